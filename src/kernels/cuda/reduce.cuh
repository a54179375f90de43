// Warp and block reductions in a fixed order, so results are reproducible. Every thread of the warp or block must call
// them, and every thread gets a result.
#pragma once

#include "kernels/cuda/ptx.cuh"

namespace ampflash::cuda {

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return max(a, b);
  }
};

// Reduces `value` within each aligned group of kLanes lanes, which by default is the whole warp.
template <int kLanes = kWarpSize, typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// Returns the sum of `value` over this lane and all lower lanes.
template <typename T>
__device__ __forceinline__ T warp_prefix_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const T below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane() >= distance) value += below;
  }
  return value;
}

// Computes two sums with one shuffle. Of two lanes `distance` apart, the lower lane returns the sum of their `first`
// values, and the upper lane the sum of their `second` values.
__device__ __forceinline__ float share_sums(float first, float second, int distance) {
  const bool upper = (threadIdx.x & distance) != 0;
  return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, distance);
}

template <typename T, typename Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine, T identity) {
  __shared__ T of_warp[kWarpSize];
  const unsigned lane = threadIdx.x % kWarpSize;
  value = warp_reduce(value, combine);
  __syncthreads();  // other warps may still be reading `of_warp` for the previous reduction
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / kWarpSize ? of_warp[lane] : identity, combine);
}

}  // namespace ampflash::cuda
