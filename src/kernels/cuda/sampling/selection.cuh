// Block-wide searches over values that a `visit(callback)` function deals out to the threads.
#pragma once

#include <cmath>

#include "core/numbers.h"
#include "kernels/cuda/reduce.cuh"

namespace ampflash::cuda {

// Maps floats to integers of the same order, and back. Adding zero folds -0 into 0.
__device__ __forceinline__ uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0));
  return (bits & 0x80000000U) != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float from_ordered_bits(uint32_t bits) {
  return __uint_as_float((bits & 0x80000000U) != 0 ? bits & 0x7fffffffU : ~bits);
}

// A token and its score as one integer: a higher score wins, then a lower id. Zero stands for no token.
using Ranked = unsigned long long;

__device__ __forceinline__ Ranked rank(float score, TokenId token) {
  return Ranked{ordered_bits(score)} << 32 | ~static_cast<uint32_t>(token);
}

__device__ __forceinline__ TokenId token_of(Ranked ranked) {
  return ranked == 0 ? 0 : static_cast<TokenId>(~static_cast<uint32_t>(ranked));
}

// The highest rank(value, token) among the visited.
template <typename Visit, typename Rank>
__device__ Ranked best_of(const Visit& visit, const Rank& rank_of) {
  Ranked best = 0;
  visit([&](float value, TokenId token) { best = max(best, rank_of(value, token)); });
  return block_reduce(best, Max{}, Ranked{0});
}

// The highest value v for which the weights of all values >= v reach `goal`; -inf when all of them fall short.
// It is found a byte at a time. Weights are integers, so the order of the atomic additions does not matter.
template <typename Visit, typename Weight>
__device__ float cut_at(const Visit& visit, const Weight& weight_of, uint32_t goal) {
  constexpr int kBins = 256;
  constexpr int kLaneBins = kBins / kWarpSize;
  __shared__ uint32_t bins[kBins];
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  uint32_t prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    __syncthreads();
    if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
    __syncthreads();
    visit([&](float value, TokenId) {
      const uint32_t bits = ordered_bits(value) >> shift;
      if (bits >> 8 == prefix) atomicAdd(&bins[kBins - 1 - bits % kBins], weight_of(value));
    });
    __syncthreads();

    // Every warp scans the bins itself, highest values first.
    uint32_t own = 0;
    for (int i = 0; i < kLaneBins; ++i) own += bins[lane * kLaneBins + i];
    uint32_t running = own;
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const uint32_t before = __shfl_up_sync(kAllLanes, running, distance);
      if (lane >= distance) running += before;
    }
    const int finder = __ffs(static_cast<int>(__ballot_sync(kAllLanes, running >= goal ? 1 : 0))) - 1;
    if (finder < 0) return -INFINITY;
    goal -= __shfl_sync(kAllLanes, running - own, finder);
    int bin = finder * kLaneBins;
    for (; bins[bin] < goal; ++bin) goal -= bins[bin];
    prefix = prefix << 8 | (kBins - 1 - bin);
  }
  return from_ordered_bits(prefix);
}

template <typename Visit>
__device__ float kth_highest(const Visit& visit, int k) {
  return cut_at(visit, [](float) { return 1U; }, k);
}

}  // namespace ampflash::cuda
