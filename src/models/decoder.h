#pragma once

#include <span>
#include <vector>

#include "models/layer.h"

namespace ampflash {

// A drafter lists by index the target's layers whose outputs it needs, its "taps". This index stands for the token
// embeddings, which are the first layer's input.
inline constexpr int kEmbeddingTap = -1;

// One rank's shard of a transformer's layers and final norm. Used for both the target model and the drafters.
class Decoder {
 public:
  // Pass `target` only when building a drafter. A drafter's layers either attend to the target's KV cache, or get KV
  // cache layers of their own, numbered after the target's.
  Decoder(const ModelSource& source, const DecoderSpec& spec, const Decoder* target = nullptr);

  // Runs all layers. The input embeddings are in Activations::branch, and the output goes to Activations::normed.
  // `taps` lists the layers whose hidden states a drafter needs; those are copied to Activations::taps, in that order.
  void forward(const Pass& pass, float embedding_scale, std::span<const int> taps) const;

  // `forward` split in two, to save work in prefill. The "top layers" are the last layer that writes to the KV cache
  // and all layers after it. Their outputs are needed only for tokens that get logits. So `fill_cache` runs the lower
  // layers and writes the first top layer's keys and values, for all tokens, and `run_top_layers` can then run on just
  // a few tokens.
  void fill_cache(const Pass& pass, float embedding_scale, std::span<const int> taps) const;
  void run_top_layers(Pass pass, std::span<const int> taps) const;
  [[nodiscard]] int first_top_layer() const { return first_top_layer_; }

  [[nodiscard]] std::span<const Layer> layers() const { return layers_; }
  // One past the index of the last KV cache layer that this decoder writes. A drafter's indices follow the target's.
  [[nodiscard]] int cached_layers_end() const { return cached_layers_end_; }
  [[nodiscard]] WeightsRead weights_read() const;

 private:
  void tap(ResidualStream& stream, int layer, std::span<const int> taps) const;
  void run_layers(ResidualStream& stream, int first, int end, std::span<const int> taps) const;
  void finish(ResidualStream& stream, int first_layer, std::span<const int> taps) const;

  const DecoderSpec& spec_;
  int cached_layers_end_;
  int first_top_layer_ = 0;
  std::vector<Layer> layers_;
  const float* final_norm_;
};

}  // namespace ampflash
