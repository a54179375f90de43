// Number types shared by host and device code.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define AMPFLASH_HOST_DEVICE __host__ __device__
#else
#define AMPFLASH_HOST_DEVICE
#endif

namespace ampflash {

using TokenId = int32_t;

struct Bf16 {
  uint16_t bits;
};

struct Fp16 {
  uint16_t bits;
};

AMPFLASH_HOST_DEVICE inline float to_float(Bf16 value) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(uint32_t{value.bits} << 16);
#else
  return std::bit_cast<float>(uint32_t{value.bits} << 16);
#endif
}

AMPFLASH_HOST_DEVICE inline float to_float(Fp16 value) {
  const uint32_t magnitude = uint32_t{value.bits & 0x7fffU} << 13;
  // An all-ones exponent means infinity or NaN. For other values, multiplying by 2^112 changes the exponent's bias from
  // fp16's 15 to fp32's 127, and normalizes subnormals too.
  const float result = (value.bits & 0x7c00U) == 0x7c00U ? std::bit_cast<float>(magnitude | 0x7f800000U)
                                                         : std::bit_cast<float>(magnitude) * 0x1p112F;
  return (value.bits & 0x8000U) != 0 ? -result : result;
}

// Rounds to nearest, ties to even, as the GPU does.
inline Bf16 to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return {static_cast<uint16_t>(is_nan ? 0x7fffU : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16)};
}

Fp16 to_fp16(float value);

template <typename T>
AMPFLASH_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
AMPFLASH_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace ampflash
