// Arithmetic::kInt8PerToken: a W8A8 matmul from int4 weights, on every back end. Activations have one scale per token
// and weights one per output channel, so a whole dot product is summed in integers and scaled once.
//
// The group-quantized int4 weights are requantized to per-channel int8 as they are read:
//   multiplier = round(16 * group scale / channel scale)
//   int8 weight = round((int4 weight - zero point) * multiplier / 16)
#pragma once

#include <cmath>

#include "kernels/int8_rows.h"

namespace ampflash {

inline constexpr int kMultiplierUnits = 16;

// The largest magnitude that an int4 weight can have, given its quantization group's scale and zero point.
AMPFLASH_HOST_DEVICE inline float group_peak(float scale, int zero) {
  return fabsf(scale) * static_cast<float>(zero > 7 ? zero : 15 - zero);
}

// Returns 16 / channel scale, the factor that turns a group's scale into its multiplier. The channel scale is `peak` /
// 127, where `peak` is the largest magnitude among the output channel's weights.
AMPFLASH_HOST_DEVICE inline float multiplier_factor(float peak) {
  return 127 * kMultiplierUnits / fmaxf(peak, 0x1p-60F);
}

AMPFLASH_HOST_DEVICE inline int group_multiplier(float scale, float factor) {
  return static_cast<int>(rintf(scale * factor));
}

// Requantizes an int4 weight to int8. `level` is the stored int4 value minus its zero point.
AMPFLASH_HOST_DEVICE inline int folded_code(int level, int multiplier) {
  return (level * multiplier + kMultiplierUnits / 2) >> 4;
}

AMPFLASH_HOST_DEVICE inline float group_peak(const GgmlFormat& format, const GgmlGroup& group) {
  return fmaxf(fabsf(group.minimum), fabsf(fmaf(group.scale, format.reach, group.minimum)));
}

// Requantizes a group of weights from one of ggml's block types to int8:
//   int8 weight = round((level * multiplier + 256 * group minimum / channel scale) / 256)
// The multiplier is round(256 * group scale / channel scale). It uses 256 where int4's uses 16, because ggml's larger
// levels magnify its rounding error. `factor` is from multiplier_factor().
struct GgmlFolding {
  AMPFLASH_HOST_DEVICE GgmlFolding(const GgmlGroup& group, float factor)
      : multiplier(group_multiplier(group.scale, 16 * factor)),
        addend(group_multiplier(group.minimum, 16 * factor) + 128) {}

  // Returns the int8 weight for `level`. `Integer` may be a SIMD vector.
  template <typename Integer>
  [[gnu::always_inline]] static Integer code(const Integer& level, const Integer& multiplier, const Integer& addend) {
    return (level * multiplier + addend) >> 8;
  }

  int multiplier;
  int addend;
};

}  // namespace ampflash
