// A vision tower's shape, and an image in a prompt. python/ampflash/specs/vision.py explains the fields.
#pragma once

#include <array>
#include <memory>
#include <variant>
#include <vector>

#include "weights/checkpoint.h"

namespace ampflash {

class VisionTower;
struct TowerSource;

// The sizes of a vision transformer.
struct VitShape {
  int layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int heads = 0;
  int head_dim = 0;
  float norm_epsilon = 0;
  float rope_theta = 0;
};

struct GemmaTowerSpec : VitShape {
  bool standardize = false;
  bool clipped = false;

  [[nodiscard]] std::unique_ptr<VisionTower> load(const TowerSource& source) const;
};

struct QwenTowerSpec : VitShape {
  int frames = 0;
  int table_side = 0;

  [[nodiscard]] std::unique_ptr<VisionTower> load(const TowerSource& source) const;
};

struct PatchEmbedderSpec {
  int hidden_size = 0;
  float norm_epsilon = 0;
  int positions = 0;
  bool axes_first = false;

  [[nodiscard]] std::unique_ptr<VisionTower> load(const TowerSource& source) const;
};

struct VisionSpec {
  CheckpointSpec checkpoint;
  std::variant<GemmaTowerSpec, QwenTowerSpec, PatchEmbedderSpec> tower;
  int patch_side = 0;
  int pool_side = 0;
  int max_tokens = 0;
  bool channels_first = false;
  std::array<float, 3> mean{};
  std::array<float, 3> deviation{};
  bool bidirectional = false;
  TokenId pad_token = 0;

  [[nodiscard]] int token_side() const { return patch_side * pool_side; }
};

struct Image {
  int first = 0;
  int columns = 0;
  int rows = 0;
  std::vector<uint8_t> pixels;
  std::array<uint32_t, 8> digest{};
  bool bidirectional = true;  // Engine::submit copies this from the VisionSpec

  [[nodiscard]] int tokens() const { return columns * rows; }
  [[nodiscard]] int end() const { return first + tokens(); }
};

}  // namespace ampflash
