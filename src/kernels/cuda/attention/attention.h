#pragma once

#include <cstddef>
#include <span>

#include "kernels/attention.h"
#include "kernels/cuda/device.h"

namespace ampflash::cuda {

// The workspace size to allocate for attention(), for any batch. The workspace holds the partial results of split-KV
// attention, and a batch with more of those than fit is run in several launches.
size_t attention_workspace_bytes(int multiprocessors);

// Launches paged attention. Safe to capture in a CUDA graph: lengths, row starts and page tables are read on the
// device. The workspace needs no initialisation. Throws InvalidRequest for a call that it cannot serve.
void attention(const AttentionArgs& args, std::span<std::byte> workspace, const Queue& queue);

void write_attention_cache(const CacheWriteArgs& args, const Queue& queue);

}  // namespace ampflash::cuda
