// Quantization of keys and values for the KV cache, on every back end. A stored number is a one-byte code times a
// scale, and each token's head has one scale.
//
// The 4-bit format takes 4.5 bits a number. Its int8 code is (nibble - 8) * multiplier, and each group of 16 dimensions
// has its own multiplier, from -15 to 15. Nibbles reach -8 but only 7, so the multiplier's sign gives the longer side
// to the group's largest number.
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

// Throws InvalidRequest if the cache has 4 bits, but a head size or scales that the format cannot have.
void check_int4_cache(const PagedCache& cache, int head_dim);

inline constexpr int kInt4GroupDims = 16;
inline constexpr int kInt4WordGroups = kInt4WordDims / kInt4GroupDims;
inline constexpr int kInt4MultiplierBits = 5;
inline constexpr int kInt4ScaleShift = kInt4WordGroups * kInt4MultiplierBits;
// The scale's 12 bits are those of a bf16, less this offset. So they cover 2^-20 up to nearly 2^12.
inline constexpr uint32_t kInt4ScaleOffset = (127 - 20) << 7;

AMPFLASH_HOST_DEVICE inline float int4_scale(uint32_t scale_word) {
  return to_float(Bf16{static_cast<uint16_t>((scale_word >> kInt4ScaleShift) + kInt4ScaleOffset)});
}

// `group` counts within the word, from 0 to 3.
AMPFLASH_HOST_DEVICE inline int int4_multiplier(uint32_t scale_word, int group) {
  return static_cast<int32_t>(scale_word << (32 - kInt4MultiplierBits * (group + 1))) >> (32 - kInt4MultiplierBits);
}

// The int8 codes of the four low nibbles of `nibbles`; shift it right by 4 for the high ones. With 128 added, each code
// fits an unsigned byte, so one multiply-add makes all four with no carry between them.
AMPFLASH_HOST_DEVICE inline uint32_t int4_codes(uint32_t nibbles, int multiplier) {
  const auto factor = static_cast<uint32_t>(multiplier);
  uint32_t offset = 0x80808080U - 0x08080808U * factor;
#ifdef __CUDA_ARCH__
  asm("" : "+r"(offset));  // stops the compiler from factoring, which would cost an instruction for each call
#endif
  return ((nibbles & 0x0f0f0f0fU) * factor + offset) ^ 0x80808080U;
}

// Encoding a head takes three steps.
// 1. Divide it by int4_first_scale(its largest magnitude), which gives its "levels".
// 2. For each group, try kInt4Candidates multipliers, and keep the first with the least squared error.
// 3. Store the scale sum(value^2) / sum(value * code). A least-squares scale would shrink every key a little, and so
//    flatten the softmax; this one leaves the error at right angles to the key.
inline constexpr int kInt4Candidates = 4;

AMPFLASH_HOST_DEVICE inline float int4_first_scale(float peak) {
  return fmaxf(cache_scale(CacheCodec::kInt4, peak), int4_scale(0));
}

// The `candidate`-th multiplier to try for a group whose levels range from `least` to `most`.
AMPFLASH_HOST_DEVICE inline float int4_candidate(float least, float most, int candidate) {
  const float size = fminf(fmaxf(rintf(fmaxf(most, -least) / 8) + static_cast<float>(candidate - 1), 1), 15);
  return most > -least ? -size : size;
}

// nibble - 8, for a level that is already divided by its group's multiplier.
AMPFLASH_HOST_DEVICE inline float int4_step(float quotient) { return fminf(fmaxf(rintf(quotient), -8), 7); }

// The bits that a dimension adds to its word of nibbles.
AMPFLASH_HOST_DEVICE inline uint32_t int4_nibble_bits(float step, int dim) {
  return static_cast<uint32_t>(step + 8) << (dim % 4 * 8 + dim % 8 / 4 * 4);
}

// The bits that a group adds to its word of scales. `group` counts within the head.
AMPFLASH_HOST_DEVICE inline uint32_t int4_multiplier_bits(float multiplier, int group) {
  const auto bits = static_cast<uint32_t>(static_cast<int>(multiplier)) % (1U << kInt4MultiplierBits);
  return bits << (group % kInt4WordGroups * kInt4MultiplierBits);
}

// The bits that the scale of step 3 adds to every word of scales. `products` is sum(value * code).
AMPFLASH_HOST_DEVICE inline uint32_t int4_scale_bits(float squares, float products) {
  const float scale = fminf(fmaxf(products > 0 ? squares / products : 0, int4_scale(0)), int4_scale(~0U));
  return (((std::bit_cast<uint32_t>(scale) + 0x8000U) >> 16) - kInt4ScaleOffset) << kInt4ScaleShift;
}

}  // namespace ampflash
