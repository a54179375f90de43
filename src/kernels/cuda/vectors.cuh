// Moving bf16 values in and out of fp32 registers, several at a time.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace ampflash::cuda {

__device__ __forceinline__ float2 widen_pair(uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}

__device__ __forceinline__ uint32_t narrow_pair(float low, float high) {
  const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
  return pair.x | static_cast<uint32_t>(pair.y) << 16;
}

template <typename Vector>
__device__ __forceinline__ Vector load_as(const void* source) {
  return *static_cast<const Vector*>(source);
}

template <typename Vector>
__device__ __forceinline__ void store_as(void* destination, Vector value) {
  *static_cast<Vector*>(destination) = value;
}

}  // namespace ampflash::cuda
