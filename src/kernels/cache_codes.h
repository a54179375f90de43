// Quantization of keys and values for the KV cache, on every back end. Each number is an 8-bit value (its code) times a
// scale, with one scale for each token and head.
//
// The 4-bit format takes 4.5 bits a number. It stores an int8 code as (nibble - 8) * multiplier, with one multiplier
// from -15 to 15 for each group of 16 dimensions. nibble - 8 ranges from -8 to +7. The multiplier's sign is chosen so
// that the group's number of largest magnitude falls on the negative side, which has one more step.
//   Nibbles: a 32-bit word holds 8 dimensions. The low halves of its bytes are dimensions 0-3, and the high halves 4-7.
//   Scales: one 32-bit word for 64 dimensions. Bits 5g to 5g + 4 are group g's multiplier, in two's complement. Bits 20
//   to 31 are the head's scale, the same in all its words: an unsigned float of 5 exponent and 7 mantissa bits.
#pragma once

#include <cuda_fp8.h>

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/numbers.h"
#include "kernels/attention.h"

namespace ampflash {

// The scale that maps `peak`, the largest magnitude in a head, to the codec's largest code.
AMPFLASH_HOST_DEVICE inline float cache_scale(CacheCodec codec, float peak) { return peak / largest_code(codec); }

// The byte that stores `level`, a value already divided by its scale, in an 8-bit cache. Rounds to nearest, ties to
// even, and saturates.
AMPFLASH_HOST_DEVICE inline uint8_t cache_code(CacheCodec codec, float level) {
  switch (codec) {
    case CacheCodec::kFp8:
      return __nv_cvt_float_to_fp8(level, __NV_SATFINITE, __NV_E4M3);
    case CacheCodec::kInt8:
    case CacheCodec::kInt4:
    case CacheCodec::kHalf:
      break;
  }
  const float limit = largest_code(CacheCodec::kInt8);
  const float clamped = fmaxf(fminf(level, limit), -limit);
#ifdef __CUDA_ARCH__
  return static_cast<uint8_t>(__float2int_rn(clamped));
#else
  return static_cast<uint8_t>(std::lrint(clamped));
#endif
}

// Throws InvalidRequest if the cache is 4-bit and that format does not support its head size or scales.
void check_int4_cache(const PagedCache& cache, int head_dim);

inline constexpr int kInt4GroupDims = 16;
inline constexpr int kInt4WordGroups = kInt4WordDims / kInt4GroupDims;
inline constexpr int kInt4MultiplierBits = 5;
inline constexpr int kInt4ScaleShift = kInt4WordGroups * kInt4MultiplierBits;
// The 4-bit cache stores a scale in 12 bits: its bf16 bits minus this offset. That covers 2^-20 to nearly 2^12.
inline constexpr uint32_t kInt4ScaleOffset = (127 - 20) << 7;

AMPFLASH_HOST_DEVICE inline float int4_scale(uint32_t scale_word) {
  return to_float(Bf16{static_cast<uint16_t>((scale_word >> kInt4ScaleShift) + kInt4ScaleOffset)});
}

// Extracts the signed 5-bit multiplier of `group` (0 to 3) from a word of the 4-bit cache's scales.
AMPFLASH_HOST_DEVICE inline int int4_multiplier(uint32_t scale_word, int group) {
  return static_cast<int32_t>(scale_word << (32 - kInt4MultiplierBits * (group + 1))) >> (32 - kInt4MultiplierBits);
}

// Expands the low nibble of each byte to an int8, (nibble - 8) * multiplier. One multiply-add does all four bytes: a
// temporary offset of 128 keeps each byte non-negative, so nothing carries between them.
AMPFLASH_HOST_DEVICE inline uint32_t int4_codes(uint32_t nibbles, int multiplier) {
  const auto factor = static_cast<uint32_t>(multiplier);
  uint32_t offset = 0x80808080U - 0x08080808U * factor;
#ifdef __CUDA_ARCH__
  asm("" : "+r"(offset));  // stops the compiler from rearranging this into more instructions
#endif
  return ((nibbles & 0x0f0f0f0fU) * factor + offset) ^ 0x80808080U;
}

// Quantizing one head's key or value to 4 bits takes three steps.
// 1. Divide it by int4_first_scale(its largest magnitude). The results are called levels.
// 2. For each group of 16, try kInt4Candidates multipliers, and keep the one with the least squared error.
// 3. Store the scale sum(value^2) / sum(value * code). The usual least-squares scale would shrink every key slightly,
//    and so flatten the softmax.
inline constexpr int kInt4Candidates = 4;

AMPFLASH_HOST_DEVICE inline float int4_first_scale(float peak) {
  return fmaxf(cache_scale(CacheCodec::kInt4, peak), int4_scale(0));
}

// The `candidate`-th multiplier to try for a group whose levels range from `least` to `most`. Candidate 1 comes closest
// to making the level of largest magnitude -8 times the multiplier. The other candidates are its neighbours in size.
AMPFLASH_HOST_DEVICE inline float int4_candidate(float least, float most, int candidate) {
  const float size = fminf(fmaxf(rintf(fmaxf(most, -least) / 8) + static_cast<float>(candidate - 1), 1), 15);
  return most > -least ? -size : size;
}

// Rounds `quotient`, a level divided by its group's multiplier, to a 4-bit value from -8 to 7.
AMPFLASH_HOST_DEVICE inline float int4_step(float quotient) { return fminf(fmaxf(rintf(quotient), -8), 7); }

// The nibble for `step` (-8 to 7), which is step + 8, shifted to the place of dimension `dim` in its 32-bit word.
AMPFLASH_HOST_DEVICE inline uint32_t int4_nibble_bits(float step, int dim) {
  return static_cast<uint32_t>(step + 8) << (dim % 4 * 8 + dim % 8 / 4 * 4);
}

// A group's multiplier, shifted to its place in the word of scales. `group` counts from the head's start.
AMPFLASH_HOST_DEVICE inline uint32_t int4_multiplier_bits(float multiplier, int group) {
  const auto bits = static_cast<uint32_t>(static_cast<int>(multiplier)) % (1U << kInt4MultiplierBits);
  return bits << (group % kInt4WordGroups * kInt4MultiplierBits);
}

// The head's scale, sum(value^2) / sum(value * code), rounded to 12 bits and shifted to its place in a word of scales.
AMPFLASH_HOST_DEVICE inline uint32_t int4_scale_bits(float squares, float products) {
  const float scale = fminf(fmaxf(products > 0 ? squares / products : 0, int4_scale(0)), int4_scale(~0U));
  return (((std::bit_cast<uint32_t>(scale) + 0x8000U) >> 16) - kInt4ScaleOffset) << kInt4ScaleShift;
}

}  // namespace ampflash
