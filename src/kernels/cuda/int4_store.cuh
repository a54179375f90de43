// Quantizes one head into a 4-bit KV cache, with a whole warp. cache_codes.h gives the format and the steps.
#pragma once

#include <functional>

#include "kernels/cache_codes.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda {

// Quantizes a lane's kDims consecutive dimensions to 4 bits. Each group of 16 dimensions has one integer multiplier,
// which the lanes that hold the group choose together.
template <int kDims>
struct Int4Run {
  uint32_t nibbles = 0;     // the 4-bit values of 8 dimensions: this lane's and those of its neighbours
  uint32_t multiplier = 0;  // the group's multiplier, shifted to its place in the 32-bit word of scales
  float products = 0;       // this lane's sum of value * (4-bit value * multiplier), for int4_scale_bits()

  __device__ Int4Run(const Pack<float, kDims>& values, float inverse_scale, int first_dim) {
    constexpr int kGroupLanes = kInt4GroupDims / kDims;
    Pack<float, kDims> levels;
    float most = -INFINITY;
    float least = INFINITY;
#pragma unroll
    for (int i = 0; i < kDims; ++i) {
      levels.at[i] = values.at[i] * inverse_scale;
      most = fmaxf(most, levels.at[i]);
      least = fminf(least, levels.at[i]);
    }
    most = warp_reduce<kGroupLanes>(most, Max{});
    least = -warp_reduce<kGroupLanes>(-least, Max{});

    float best = 1;
    float best_error = INFINITY;
#pragma unroll
    for (int candidate = 0; candidate < kInt4Candidates; ++candidate) {
      const float tried = int4_candidate(least, most, candidate);
      const float inverse = __fdividef(1, tried);
      float error = 0;
#pragma unroll
      for (const float level : levels.at) {
        const float miss = int4_step(level * inverse) * tried - level;
        error += miss * miss;
      }
      error = warp_reduce<kGroupLanes>(error, Sum{});
      best = error < best_error ? tried : best;
      best_error = fminf(error, best_error);
    }

    const float inverse = __fdividef(1, best);
#pragma unroll
    for (int i = 0; i < kDims; ++i) {
      const float step = int4_step(levels.at[i] * inverse);
      nibbles |= int4_nibble_bits(step, first_dim % 8 + i);
      products += values.at[i] * step * best;
    }
    nibbles = warp_reduce<8 / kDims>(nibbles, std::bit_or{});
    multiplier = int4_multiplier_bits(best, first_dim / kInt4GroupDims);
  }
};

// Quantizes and stores a head of 2 * `half` dimensions. In lane l, low.at[i] is dimension l * kDims + i, and high.at[i]
// is dimension half + l * kDims + i. Lanes with l * kDims >= half store nothing, but must call this too, for the
// shuffles.
template <int kDims>
__device__ void store_int4(Pack<float, kDims> low, Pack<float, kDims> high, int half, uint8_t* head, float* scales) {
  const int dim = static_cast<int>(threadIdx.x % kWarpSize) * kDims;
  float peak = 0;
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kDims; ++i) {
    if (dim >= half) low.at[i] = high.at[i] = 0;
    peak = fmaxf(peak, fmaxf(fabsf(low.at[i]), fabsf(high.at[i])));
    squares += low.at[i] * low.at[i] + high.at[i] * high.at[i];
  }
  const float inverse = __fdividef(1, int4_first_scale(warp_reduce(peak, Max{})));
  const Int4Run<kDims> first(low, inverse, dim);
  const Int4Run<kDims> second(high, inverse, half + dim);
  const uint32_t scale =
      int4_scale_bits(warp_reduce(squares, Sum{}), warp_reduce(first.products + second.products, Sum{}));

  auto* words = reinterpret_cast<uint32_t*>(head);
  if (dim < half && dim % 8 == 0) {
    words[dim / 8] = first.nibbles;
    words[(half + dim) / 8] = second.nibbles;
  }
  const auto store_scales = [&](int first_dim, uint32_t multipliers) {
    multipliers = warp_reduce<std::min(kWarpSize, kInt4WordDims / kDims)>(multipliers, std::bit_or{});
    if (dim < half && dim % kInt4WordDims == 0)
      scales[first_dim / kInt4WordDims] = __uint_as_float(scale | multipliers);
  };
  if constexpr (kDims == 1) {  // a head of 64 dimensions has one word of scales for both halves
    store_scales(0, first.multiplier | second.multiplier);
  } else {
    store_scales(dim, first.multiplier);
    store_scales(half + dim, second.multiplier);
  }
}

}  // namespace ampflash::cuda
