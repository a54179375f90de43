// Block-wide argmax and radix select. The input is a function visit(callback), which every thread calls, and which
// calls callback(value, token) for that thread's share of the values.
#pragma once

#include <cmath>

#include "core/numbers.h"
#include "kernels/cuda/reduce.cuh"

namespace ampflash::cuda {

// Maps floats to unsigned integers of the same order; from_ordered_bits is the inverse. Adding zero turns -0 into 0.
__device__ __forceinline__ uint32_t ordered_bits(float value) {
  const uint32_t bits = __float_as_uint(__fadd_rn(value, 0));
  return (bits & 0x80000000U) != 0 ? ~bits : bits | 0x80000000U;
}

__device__ __forceinline__ float from_ordered_bits(uint32_t bits) {
  return __uint_as_float((bits & 0x80000000U) != 0 ? bits & 0x7fffffffU : ~bits);
}

// A token and its score packed into one integer, so that the maximum has the highest score and, among ties, the lowest
// token id. Zero means no token.
using Ranked = unsigned long long;

__device__ __forceinline__ Ranked rank(float score, TokenId token) {
  return Ranked{ordered_bits(score)} << 32 | ~static_cast<uint32_t>(token);
}

__device__ __forceinline__ TokenId token_of(Ranked ranked) {
  return ranked == 0 ? 0 : static_cast<TokenId>(~static_cast<uint32_t>(ranked));
}

// A block-wide argmax: returns the maximum of rank_of(value, token) over the (value, token) pairs that `visit` yields.
template <typename Visit, typename Rank>
__device__ Ranked best_of(const Visit& visit, const Rank& rank_of) {
  Ranked best = 0;
  visit([&](float value, TokenId token) { best = max(best, rank_of(value, token)); });
  return block_reduce(best, Max{}, Ranked{0});
}

// Finds a top-k or top-p cutoff: the highest v such that the values >= v have a total weight of at least `goal`.
// Returns -inf if there is none. It is a radix select, one byte per pass. The weights are integers so that their atomic
// sums do not depend on the order of the threads.
template <typename Visit, typename Weight>
__device__ float cut_at(const Visit& visit, const Weight& weight_of, uint32_t goal) {
  constexpr int kBins = 256;
  constexpr int kLaneBins = kBins / kWarpSize;
  __shared__ uint32_t bins[kBins];
  __shared__ int found_bin;
  __shared__ uint32_t left_of_goal;
  if (threadIdx.x < kBins) bins[threadIdx.x] = 0;
  __syncthreads();
  uint32_t prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    visit([&](float value, TokenId) {
      const uint32_t bits = ordered_bits(value) >> shift;
      if (bits >> 8 == prefix) atomicAdd(&bins[kBins - 1 - bits % kBins], weight_of(value));
    });
    __syncthreads();

    // One warp scans the bins, highest values first, and empties them.
    if (const auto lane = static_cast<int>(threadIdx.x); lane < kWarpSize) {
      uint32_t own[kLaneBins];
      uint32_t total = 0;
#pragma unroll
      for (int i = 0; i < kLaneBins; ++i) total += own[i] = bins[lane * kLaneBins + i], bins[lane * kLaneBins + i] = 0;
      uint32_t running = warp_prefix_sum(total);
      if (lane == kWarpSize - 1 && running < goal) found_bin = -1;
      running -= total;
#pragma unroll
      for (int i = 0; i < kLaneBins; running += own[i++]) {
        if (running < goal && goal <= running + own[i]) found_bin = lane * kLaneBins + i, left_of_goal = goal - running;
      }
    }
    __syncthreads();
    if (found_bin < 0) return -INFINITY;
    goal = left_of_goal;
    prefix = prefix << 8 | (kBins - 1 - found_bin);
  }
  return from_ordered_bits(prefix);
}

template <typename Visit>
__device__ float kth_highest(const Visit& visit, int k) {
  return cut_at(visit, [](float) { return 1U; }, k);
}

}  // namespace ampflash::cuda
