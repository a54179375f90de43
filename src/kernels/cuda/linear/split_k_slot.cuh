// A slot through which one block passes four split-K partial sums to another, in a single trip through L2, with no flag
// and no fence.
//
// The reader polls until no word of the slot is zero, and then zeroes it again. Floats are stored with their bits
// inverted, so that 0.0 does not look empty. Only the NaN with every bit set would look empty, and GPU arithmetic never
// produces that NaN.
#pragma once

#include <cstdint>

namespace ampflash::cuda {

__device__ __forceinline__ void post_slot(float4* slot, float4 values) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(slot), "r"(~__float_as_uint(values.x)),
               "r"(~__float_as_uint(values.y)), "r"(~__float_as_uint(values.z)), "r"(~__float_as_uint(values.w)));
}

__device__ __forceinline__ uint4 peek_slot(const float4* slot) {
  uint4 words;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(slot));
  return words;
}

// A 16-byte store is not atomic, so all four words are checked.
__device__ __forceinline__ bool has_arrived(uint4 words) {
  return min(min(words.x, words.y), min(words.z, words.w)) != 0;
}

__device__ __forceinline__ float4 slot_values(uint4 words) {
  return {__uint_as_float(~words.x), __uint_as_float(~words.y), __uint_as_float(~words.z), __uint_as_float(~words.w)};
}

__device__ __forceinline__ void clear_slot(float4* slot) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %1, %1, %1};" ::"l"(slot), "r"(0));
}

}  // namespace ampflash::cuda
