#pragma once

#include "cache/layout.h"
#include "models/decoder.h"
#include "scheduler/round_costs.h"

namespace ampflash {

// The work on one of `ranks`. A layer that attends to another layer's keys and values reads them again.
AttentionWork attention_work(const Decoder& decoder, const CacheLayout& layout, int ranks);

}  // namespace ampflash
