// The largest magnitude among eight bf16 values, as a bit pattern. Non-negative floats compare as their bits do.
#pragma once

#include "kernels/cuda/reduce.cuh"

namespace ampflash::cuda {

__device__ __forceinline__ uint32_t greatest_magnitude(uint4 pairs) {
  const auto greater = [](uint32_t a, uint32_t b) {
    asm("{ .reg .b32 a, b; abs.bf16x2 a, %0; abs.bf16x2 b, %1; max.NaN.bf16x2 %0, a, b; }" : "+r"(a) : "r"(b));
    return a;
  };
  const uint32_t pair = greater(greater(pairs.x, pairs.y), greater(pairs.z, pairs.w));
  return max(pair & 0x7fffU, pair >> 16);
}

}  // namespace ampflash::cuda
