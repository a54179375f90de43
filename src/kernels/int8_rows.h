// How Arithmetic::kInt8 quantizes activations (W4A8), on every back end.
//
// A row of activations is cut into groups of input channels that match the weights' quantization groups. Each group
// gets a scale of its own, and each value is rounded to the nearest multiple of that scale.
#pragma once

#include "kernels/operations.h"

namespace ampflash {

// The int8 scale of a group of activations. `peak` is the bf16 bit pattern of the group's largest magnitude. Compared
// as integers, a NaN's bits exceed any number's, so a NaN input gives a NaN scale and is not hidden.
AMPFLASH_HOST_DEVICE inline float int8_scale(uint16_t peak) {
  constexpr uint16_t kLeastPeak = 0x0d80;  // 2^-100, so that the scale is never zero or subnormal
  return to_float(Bf16{peak > kLeastPeak ? peak : kLeastPeak}) / 127;
}

// 1.5 * 2^23. Adding it to a float of magnitude below 2^22 rounds that float to an integer, which then sits in the low
// bits of the sum. The kernels use this to convert between float and int, both ways, without a conversion instruction.
inline constexpr float kIntegerShift = 0x1.8p23F;

// Quantizes `value` to int8, rounding ties to even. The result is in the lowest byte; the other bytes are not zero.
AMPFLASH_HOST_DEVICE inline uint32_t int8_code(float value, float scale) {
  return std::bit_cast<uint32_t>(value / scale + kIntegerShift);
}

}  // namespace ampflash
