#pragma once

#include "models/block.h"
#include "models/source.h"

namespace ampflash {

// Grouped-query attention with RoPE over the paged cache. Each rank has some of the heads.
class Attention final : public Block {
 public:
  // `cached_layer` is this layer's index in the KV cache. If `key_owner` is not null, this layer writes no keys and
  // values, and attends to those of `key_owner`.
  Attention(const LayerSource& source, int cached_layer, const Attention* key_owner);

  void forward(ResidualStream& stream) const override;
  [[nodiscard]] WeightsRead weights_read() const override { return {kvq_projection_, output_projection_}; }
  void list_path_commits(const KvCache& cache, std::vector<CachePlane>& planes) const override;

  // Writes the rows' keys and values to the KV cache, without computing queries or attention.
  void cache_context(const Pass& pass) const;
  // Runs only the attention kernel, on the queries already in this layer's buffer. Used for timing it.
  void attend(const Pass& pass) const;

  [[nodiscard]] const LayerSpec& spec() const { return spec_; }
  // The index of the KV cache layer that this layer attends to.
  [[nodiscard]] int cached_layer() const { return cached_layer_; }

 private:
  [[nodiscard]] int kv_width() const {
    return kvq_projection_.outputs - output_projection_.inputs * (spec_.gated_output ? 2 : 1);
  }
  [[nodiscard]] RopeArgs rope_args(const Pass& pass, PartialSums sums) const;

  const DecoderSpec& decoder_;
  const LayerSpec& spec_;
  HeadShare share_;
  int cached_layer_;
  // The outputs of this matrix are the keys, values, queries and any output gates, in that order, so that
  // `cache_context` can compute just the keys and values.
  Matrix kvq_projection_;
  Matrix output_projection_;
  const float* rope_frequencies_;
  const float* q_norm_;
  const float* k_norm_;

  Bf16* kvq_ = nullptr;
  Bf16* head_outputs_ = nullptr;
};

}  // namespace ampflash
