#pragma once

#include "models/sharding.h"
#include "weights/loader.h"

namespace ampflash {

// One rank's share of a decoder layer. A norm that the family lacks is null.
struct LayerWeights {
  int heads = 0;
  int kv_heads = 0;
  const float* attention_input_norm = nullptr;
  Matrix kvq;  // keys and values come first, so that a drafter can project its context without queries
  const float* q_norm = nullptr;
  const float* k_norm = nullptr;
  const float* rope_frequencies = nullptr;
  Matrix attention_output;
  const float* attention_output_norm = nullptr;
  const float* mlp_input_norm = nullptr;
  Matrix gate_up;
  Matrix down;
  const float* mlp_output_norm = nullptr;
  float scalar = 1;
};

LayerWeights load_layer(Loader& loader, const Checkpoint& checkpoint, const DecoderSpec& spec, int index, Shard shard);

}  // namespace ampflash
