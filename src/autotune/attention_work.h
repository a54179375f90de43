#pragma once

#include "cache/layout.h"
#include "models/decoder.h"
#include "scheduler/round_costs.h"

namespace ampflash {

// The bytes read and the multiplications done by one rank in the decoder's attention layers, for each token of context.
// `ranks` is the tensor-parallel size. A KV cache that several layers share is counted once for each of them.
AttentionWork attention_work(const Decoder& decoder, const CacheLayout& layout, int ranks);

}  // namespace ampflash
