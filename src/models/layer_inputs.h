// Gemma-4 E2B and E4B have per-layer embeddings: every layer gets a small input of its own, made from the token alone.
#pragma once

#include <memory>

#include "models/block.h"
#include "models/token_table.h"

namespace ampflash {

class LayerInputs {
 public:
  LayerInputs(const ModelSource& source, const TargetSpec& spec);

  // Computes the per-layer embeddings of all layers, from the tokens and their ordinary embeddings. It reads the latter
  // from Activations::branch, which it leaves unchanged.
  void make(const Pass& pass, const TokenId* tokens) const;
  // Moves the per-layer embeddings of `rows` to the front of the buffer, for a pass over just those rows.
  void keep_rows(const Pass& pass, std::span<const int> rows) const {
    gather_rows(pass.backend(), inputs_, inputs_, rows, spec_.decoder.layer_inputs_width());
  }

 private:
  const TargetSpec& spec_;
  TokenTable table_;
  Matrix projection_;
  const float* norm_;

  // The per-layer embeddings. Shape: [rows][layers][layer_input_size].
  Bf16* inputs_;
  Bf16* projected_;
};

// Loads a layer's third block, or returns null if the model has no per-layer embeddings. The block runs after attention
// and the MLP, and adds a gated projection of the layer's embedding to the residual stream.
std::unique_ptr<Block> load_layer_input_block(const LayerSource& source);

}  // namespace ampflash
