// Reading the split-K partial sums that a matmul left for the next kernel to add up.
#pragma once

#include "kernels/cuda/vectors.cuh"
#include "kernels/operations.h"

namespace ampflash::cuda {

inline constexpr int kL2LineBytes = 128;

// Discards split-K partial sums from L2 after their last read, so that they are never written back to memory. `first`
// points at a cache line of partial sum 0, which is kept. The matching line of every other partial sum is discarded.
__device__ __forceinline__ void discard_partial_sums(const Bf16* first, const PartialSums& partial_sums) {
  if ((reinterpret_cast<uintptr_t>(first) | partial_sums.stride * sizeof(Bf16)) % kL2LineBytes != 0) return;
#pragma unroll 1
  for (int i = 1; i < partial_sums.count; ++i)
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(first + i * partial_sums.stride) : "memory");
}

// Reads kCount consecutive elements of a tensor that is stored as up to kPartialSums partial sums, and adds up each
// element's partial sums. The constructor starts all the loads and only sum() waits for them, so other loads can
// overlap.
template <int kCount, int kPartialSums>
class PendingSum {
 public:
  __device__ __forceinline__ PendingSum(const Bf16* first, const PartialSums& partial_sums) {
#pragma unroll
    for (int i = 0; i < kPartialSums; ++i) {
      if (i == 0 || i < partial_sums.count) terms_[i] = load_as<Words>(first + i * partial_sums.stride);
    }
  }

  [[nodiscard]] __device__ __forceinline__ Pack<float, kCount> sum() const {
    Pack<float, kCount> sums{};
#pragma unroll
    for (const Words& term : terms_) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        sums.at[i] += i % 2 == 0 ? widen_pair(term.at[i / 2]).x : widen_pair(term.at[i / 2]).y;
    }
    return sums;
  }

 private:
  using Words = std::conditional_t<kCount == 1, Pack<uint16_t, 1>, Pack<uint32_t, (kCount + 1) / 2>>;

  Words terms_[kPartialSums] = {};
};

}  // namespace ampflash::cuda
