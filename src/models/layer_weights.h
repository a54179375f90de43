#pragma once

#include "models/sharding.h"
#include "weights/loader.h"

namespace ampflash {

// DFlash2's convolutions of a branch's input and output.
struct BranchFilters {
  Matrix offsets;
  const float* coefficients = nullptr;  // [input, output][length][hidden]
};

// One rank's share of a decoder layer. A norm that the family lacks is null.
struct LayerWeights {
  int heads = 0;
  int kv_heads = 0;
  int cached_layer = 0;
  const float* attention_input_norm = nullptr;
  Matrix kvq;  // keys and values come first, so that a drafter can project its context without queries
  const float* q_norm = nullptr;
  const float* k_norm = nullptr;  // with borrowed keys, their owner's
  const float* rope_frequencies = nullptr;
  Matrix attention_output;
  const float* attention_output_norm = nullptr;
  const float* mlp_input_norm = nullptr;
  Matrix gate_up;
  Matrix down;
  const float* mlp_output_norm = nullptr;
  float scalar = 1;

  // The third branch, of a layer that has an input of its own.
  Matrix input_gate;
  Matrix input_projection;
  const float* input_output_norm = nullptr;

  BranchFilters attention_filters;
  BranchFilters mlp_filters;
};

// For a matrix so small that summing the ranks' shares would take longer than reading all of it.
Matrix load_whole(Loader& loader, const StoredLinear& stored);

LayerWeights load_layer(Loader& loader, const Checkpoint& checkpoint, const DecoderSpec& spec, int index, Shard shard);

}  // namespace ampflash
