// Synchronisation among the blocks of one kernel.
#pragma once

#include <cstdint>

namespace ampflash::cuda {

// Whether this is the last of `blocks` blocks to get here; it does not wait for the others. The last block sees all
// that the others wrote before their calls. `counter` must start at zero, and the last block leaves it at zero.
__device__ __forceinline__ bool arrives_last(uint32_t& counter, uint32_t blocks) {
  __syncthreads();
  if (blocks == 1) return true;
  uint32_t earlier = 0;
  if (threadIdx.x == 0)
    asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(earlier) : "l"(&counter), "r"(blocks - 1) : "memory");
  return __syncthreads_or(static_cast<int>(earlier == blocks - 1)) != 0;
}

// Polls until `ready`. Traps after some tens of seconds, so that a block that never arrives cannot hang the card.
template <typename Ready>
__device__ __forceinline__ void spin_until(const Ready& ready) {
  constexpr int kMostPolls = 1 << 26;
#pragma unroll 1
  for (int polls = 0; !ready(); ++polls) {
    if (polls == kMostPolls) __trap();
  }
}

// A grid-wide barrier, split into `arrive` and `wait` so that a block can do other work between them. What a block
// wrote before `arrive` is visible to all blocks after `wait`. All blocks must be resident, which a cooperative launch
// guarantees. The counter starts at zero and is never reset: each use adds 2^31 in total, so the last arrival flips
// its top bit.
class GridBarrier {
 public:
  __device__ explicit GridBarrier(uint32_t* counter) : counter_(counter) {}

  __device__ __forceinline__ void arrive() {
    __syncthreads();
    if (threadIdx.x != 0) return;
    const uint32_t share = blockIdx.x == 0 ? kTopBit - (gridDim.x - 1) : 1;
    asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before_)
                 : "l"(counter_), "r"(share)
                 : "memory");
  }

  __device__ __forceinline__ void wait() const {
    if (threadIdx.x == 0) {
      spin_until([this] {
        uint32_t now = 0;
        asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(counter_) : "memory");
        return ((now ^ before_) & kTopBit) != 0;
      });
    }
    __syncthreads();
  }

 private:
  static constexpr uint32_t kTopBit = 1U << 31;

  uint32_t* counter_;
  uint32_t before_ = 0;
};

}  // namespace ampflash::cuda
