// Warp and block reductions in a fixed order, so results are reproducible. Every thread must call them, and every
// thread gets the result.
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

template <typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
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
