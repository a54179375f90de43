#pragma once

#include <cstddef>
#include <span>

#include "kernels/attention.h"
#include "kernels/cuda/device.h"

namespace ampflash::cuda {

// Enough for any call: a batch whose partial results would not fit runs in parts.
size_t attention_workspace_bytes(int multiprocessors);

// Safe to capture in a graph: lengths, row starts and page tables are read on the device. The workspace may hold
// anything. Throws InvalidRequest for a call that it cannot serve.
void attention(const AttentionArgs& args, std::span<std::byte> workspace, const Queue& queue);

void write_attention_cache(const CacheWriteArgs& args, const Queue& queue);

}  // namespace ampflash::cuda
