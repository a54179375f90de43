// The arithmetic that turns a token's inputs into Gated DeltaNet's q, k, v and beta (see kernels/delta_net.h). Later
// rounds may compute a token again, in another instance of the kernel. Roundings are explicit, so that the bits agree.
#pragma once

#include "kernels/activations.h"
#include "kernels/cuda/delta_net/workspace.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda::delta {

inline constexpr int kVector = 8;  // bf16 values in 16 bytes
inline constexpr int kLaneDims = kDim / kWarpSize;
using LaneValues = Pack<float, kLaneDims>;  // one lane's part of a q, k or v that is spread over a warp
using Taps = Pack<float, kDeltaTaps>;       // one channel's convolution weights
using LaneTaps = Pack<Taps, kLaneDims>;

__device__ __forceinline__ int thread() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int warp() { return thread() / kWarpSize; }
// The same value as cuda::lane(), from a signed remainder. With cuda::lane()'s unsigned one, nvcc makes the main loop
// of the prefill kernel 13% longer.
__device__ __forceinline__ int lane() { return thread() % kWarpSize; }

__device__ __forceinline__ float silu_times(float x, float factor) { return gated(Epilogue::kGatedSilu, x, factor); }
__device__ __forceinline__ float sigmoid(float x) { return fast_inverse(__fadd_rn(1, __expf(-x))); }

__device__ __forceinline__ LaneValues widen(uint2 words) {
  return {{widen_pair(words.x).x, widen_pair(words.x).y, widen_pair(words.y).x, widen_pair(words.y).y}};
}

__device__ __forceinline__ float dot(const LaneValues& a, const LaneValues& b, float sum = 0) {
#pragma unroll
  for (int i = 0; i < kLaneDims; ++i) sum = fmaf(a.at[i], b.at[i], sum);
  return sum;
}

// Applies the convolution and SiLU to this lane's four channels. inputs[t] holds them, in bf16, for the t-th of
// kDeltaTaps tokens, the oldest first.
__device__ __forceinline__ LaneValues convolve(const LaneTaps& taps, const uint2* inputs) {
  LaneValues sums{};
#pragma unroll
  for (int tap = 0; tap < kDeltaTaps; ++tap) {
    const LaneValues values = widen(inputs[tap]);
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) sums.at[i] = fmaf(taps.at[i].at[tap], values.at[i], sums.at[i]);
  }
#pragma unroll
  for (float& sum : sums.at) sum = silu_times(sum, 1);
  return sums;
}

// Scales the vector that the warp holds to the given Euclidean length.
__device__ __forceinline__ LaneValues normalized(LaneValues values, float length) {
  const float factor = __fmul_rn(length, rsqrtf(__fadd_rn(warp_reduce(dot(values, values), Sum{}), kDeltaL2Epsilon)));
#pragma unroll
  for (float& value : values.at) value = __fmul_rn(value, factor);
  return values;
}

__device__ __forceinline__ float rms_factor(float squares, float epsilon) {
  return rsqrtf(fmaf(squares, 1.0F / kDim, epsilon));
}

}  // namespace ampflash::cuda::delta
