#pragma once

#include <memory>

#include "models/attention.h"

namespace ampflash {

// One rank's share of a decoder layer.
class Layer {
 public:
  // `cached_layer` is this layer's index in the KV cache. If `key_owner` is not null, this layer writes no keys and
  // values, and attends to those of `key_owner`.
  Layer(const LayerSource& source, int cached_layer, const Attention* key_owner);

  void forward(ResidualStream& stream) const;

  [[nodiscard]] WeightsRead weights_read() const;
  [[nodiscard]] const float* mixer_norm() const { return mixer_norm_; }
  [[nodiscard]] const Block& mixer() const { return *mixer_; }
  [[nodiscard]] const Block& feed_forward() const { return *feed_forward_; }
  [[nodiscard]] bool has_attention() const { return attention_ != nullptr; }
  // The same block as `mixer()`, except in a DFlash2 drafter, where `mixer()` wraps this attention in convolutions.
  [[nodiscard]] const Attention& attention() const { return *attention_; }

 private:
  // A norm or a block that the model does not have is null.
  const float* mixer_norm_;
  std::unique_ptr<Block> mixer_;
  const Attention* attention_ = nullptr;
  const float* mixer_output_norm_;
  const float* feed_forward_norm_;
  std::unique_ptr<Block> feed_forward_;
  const float* feed_forward_output_norm_;
  std::unique_ptr<Block> layer_input_;
  const float* layer_input_output_norm_ = nullptr;
  float scalar_ = 1;
};

}  // namespace ampflash
