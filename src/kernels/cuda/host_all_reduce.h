// An all-reduce of small messages for GPUs without peer-to-peer access. In one kernel, each rank writes its part to
// pinned host memory, waits for the others and adds up all parts. The data crosses PCIe once in each direction. Calls
// are numbered, and a call's number is its epoch.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/cuda/device.h"
#include "kernels/operations.h"

namespace ampflash::cuda {

// Each thread block sums its own slice of the data with its own flags, so blocks on one GPU never wait for each other.
inline constexpr int kHostAllReduceBlocks = 16;

// Atomics are not dependable over PCIe, so flags are set by plain stores, and each has a cache line of its own.
struct alignas(128) HostAllReduceFlag {
  uint32_t value;
};

// Pinned host memory that all ranks share. It starts as zeros.
struct HostAllReduceFlags {
  std::array<std::array<HostAllReduceFlag, kHostAllReduceBlocks>, kMaxRanks>
      posted;                   // [rank][block]: the last epoch for which that block has written its data
  HostAllReduceFlag timed_out;  // once set, no rank waits any more and the sums are wrong
};

struct HostAllReduceArgs {
  Bf16* data = nullptr;
  int64_t size = 0;  // in elements; both this and `capacity` are multiples of 8
  int rank = 0;
  int ranks = 0;
  HostAllReduceFlags* flags = nullptr;
  // Pinned host memory: `capacity` elements for each rank in even-numbered calls, then the same for odd-numbered calls.
  Bf16* parts = nullptr;
  int64_t capacity = 0;
  // Each thread block's count of calls so far, initially zero. The counts are in device memory because a kernel
  // argument could not change between replays of a CUDA graph.
  uint32_t* epochs = nullptr;
  int64_t timeout_nanoseconds = 0;
};

void host_all_reduce(const HostAllReduceArgs& args, const Queue& queue);

}  // namespace ampflash::cuda
