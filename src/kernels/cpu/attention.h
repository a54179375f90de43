#pragma once

#include "core/thread_pool.h"
#include "kernels/attention.h"

namespace ampflash::cpu {

// Always row-invariant. Throws InvalidRequest for a call that it cannot serve.
void attention(const AttentionArgs& args, ThreadPool& threads);

void write_attention_cache(const CacheWriteArgs& args);

}  // namespace ampflash::cpu
