#pragma once

#include <cuda_fp8.h>

#include "kernels/attention.h"

namespace ampflash::cuda {

// The byte that an 8-bit cache holds for `level`, which is a value over its scale.
__device__ inline uint8_t cache_code(CacheCodec codec, float level) {
  if (codec == CacheCodec::kFp8) return __nv_cvt_float_to_fp8(level, __NV_SATFINITE, __NV_E4M3);
  const float limit = largest_code(CacheCodec::kInt8);
  return static_cast<uint8_t>(__float2int_rn(fmaxf(fminf(level, limit), -limit)));
}

}  // namespace ampflash::cuda
