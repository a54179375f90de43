// A vision tower's shape. python/ampflash/specs/vision.py explains the fields.
#pragma once

#include <array>
#include <memory>
#include <variant>

#include "kernels/patch_cells.h"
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
  // How many colour values the pixels of one patch, or of one token, have.
  [[nodiscard]] int patch_values() const { return kChannels * patch_side * patch_side; }
  [[nodiscard]] int token_values() const { return kChannels * token_side() * token_side(); }
};

}  // namespace ampflash
