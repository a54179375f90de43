#pragma once

#include "cache/layout.h"
#include "models/decoder.h"
#include "scheduler/round_costs.h"

namespace ampflash {

// Adds up the bytes that the decoder's attention reads, and its multiplications, on one of `ranks` ranks. A layer that
// attends to another layer's keys and values counts their bytes again.
AttentionWork attention_work(const Decoder& decoder, const CacheLayout& layout, int ranks);

}  // namespace ampflash
