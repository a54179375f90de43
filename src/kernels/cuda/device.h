#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <span>
#include <vector>

#include "core/errors.h"

namespace ampflash::cuda {

// The most shared memory that a block may have on sm_86. No kernel uses more, even on a card that allows it.
inline constexpr int kMaxSharedBytes = 101376;

inline constexpr int kCounters = 1024;

// A stream and its launch options. Grids are sized from `multiprocessors` and not by querying the card, so that tests
// on any GPU can launch the grids of an RTX 3090, which has 82 SMs.
struct Queue {
  cudaStream_t stream = nullptr;
  int multiprocessors = 0;
  bool cooperative = false;             // start a kernel only when all its blocks can run at once
  std::span<const std::byte> streamed;  // memory that is read once, and should not evict other data from L2
  std::span<std::byte> scratch;         // device memory that an operation may use until it ends
  // kCounters words of device memory, in which a kernel can count its finished blocks. It must leave them all zero.
  uint32_t* counters = nullptr;
};

// An attribute of the calling thread's current CUDA device.
int card_attribute(cudaDeviceAttr attribute);

std::vector<cudaLaunchAttribute> launch_attributes(const Queue& queue);

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) throw Error(concat("CUDA error while ", action, ": ", cudaGetErrorString(status)));
}

}  // namespace ampflash::cuda
