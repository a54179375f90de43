// A model's shape, as read from its config. The fields are explained in python/ampflash/specs/models.py.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "cache/layout.h"
#include "kernels/matrix.h"
#include "models/family.h"
#include "weights/checkpoint.h"

namespace ampflash {

class Block;
struct LayerSource;

struct MlpSpec {
  int width_factor = 1;

  [[nodiscard]] std::unique_ptr<Block> load(const LayerSource& source) const;
};

struct ExpertsSpec {
  int experts = 0;
  int chosen = 0;
  int width = 0;

  [[nodiscard]] std::unique_ptr<Block> load(const LayerSource& source) const;
};

// To add a kind of feed-forward block, add its spec to this variant and define the spec's `load` in a new file.
using FeedForwardSpec = std::variant<MlpSpec, ExpertsSpec>;

// A decoder layer whose mixer is attention.
struct LayerSpec {
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int window = 0;
  bool causal = true;
  float score_scale = 1;
  std::vector<float> rope_frequencies;
  float rope_magnitude = 1;
  bool values_from_keys = false;
  int keys_from = -1;
  bool gated_output = false;
  FeedForwardSpec feed_forward;

  [[nodiscard]] bool borrows_keys() const { return keys_from >= 0; }
  [[nodiscard]] CacheKind cache_kind() const { return cache_kind_of(window); }
};

// A decoder layer whose mixer is Gated DeltaNet.
struct DeltaNetLayerSpec {
  int key_heads = 0;
  int value_heads = 0;
  bool stores_decay_rates = false;
  FeedForwardSpec feed_forward;

  // `cached_layer` is the layer's index in the KV cache.
  [[nodiscard]] std::unique_ptr<Block> load_mixer(const LayerSource& source, int cached_layer) const;
};

using AnyLayerSpec = std::variant<LayerSpec, DeltaNetLayerSpec>;

struct DecoderSpec {
  Family family = Family::kLlama;
  std::string prefix;
  int hidden_size = 0;
  int intermediate_size = 0;
  float norm_epsilon = 0;
  std::vector<AnyLayerSpec> layers;
  Codec float_codec = Codec::kBf16;
  int layer_input_size = 0;
  int conv_kernel_size = 0;
  int conv_group_size = 0;
  float norm_offset = 0;

  [[nodiscard]] const FamilyTraits& traits() const { return traits_of(family); }
  // Null if that layer's mixer is not attention.
  [[nodiscard]] const LayerSpec* attention_layer(int index) const { return std::get_if<LayerSpec>(&layers[index]); }
  [[nodiscard]] const FeedForwardSpec& feed_forward(int index) const {
    return std::visit([](const auto& layer) -> const FeedForwardSpec& { return layer.feed_forward; }, layers[index]);
  }
  [[nodiscard]] int layer_inputs_width() const { return static_cast<int>(layers.size()) * layer_input_size; }
};

struct TargetSpec {
  CheckpointSpec checkpoint;
  DecoderSpec decoder;
  int vocab_size = 0;
  bool tied_head = true;
  float embedding_scale = 1;
  float logit_cap = 0;
  int max_positions = 0;
  Codec table_codec = Codec::kBf16;
  bool head_in_halves = false;
};

}  // namespace ampflash
