// How a kernel takes the Addends that a product left.
#pragma once

#include "kernels/cuda/vectors.cuh"
#include "kernels/operations.h"

namespace ampflash::cuda {

inline constexpr int kL2LineBytes = 128;

// Lets the L2 cache forget the line that starts at `first` in every addend but the first, so that it is never written
// to memory. All its readers must be done.
__device__ __forceinline__ void discard_addends(const Bf16* first, const Addends& addends) {
  if ((reinterpret_cast<uintptr_t>(first) | addends.stride * sizeof(Bf16)) % kL2LineBytes != 0) return;
#pragma unroll 1
  for (int i = 1; i < addends.count; ++i)
    asm volatile("discard.global.L2 [%0], 128;" ::"l"(first + i * addends.stride) : "memory");
}

// Loads a tensor's addends when it is made, and waits for none of them before `sum`.
template <int kCount, int kAddends>
class PendingSum {
 public:
  __device__ __forceinline__ PendingSum(const Bf16* first, const Addends& addends) {
#pragma unroll
    for (int i = 0; i < kAddends; ++i) {
      if (i == 0 || i < addends.count) terms_[i] = load_as<Words>(first + i * addends.stride);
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

  Words terms_[kAddends] = {};
};

}  // namespace ampflash::cuda
