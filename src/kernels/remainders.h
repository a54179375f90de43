// An 8-bit embedding table or LM head, split into two int4 matrices: a coarse one, and the remainders.
//
// Each weight is quantized to an integer from -128 to 112. A pseudo-random offset from 0 to 15 (the dither) is added,
// and the sum is split as 16 * high + low. The coarse matrix holds `high`, and the remainders hold `low`. The dither
// depends only on the input channel, and is subtracted again on use. It makes the coarse matrix's errors random, so
// that refinement.h can bound their sum.
//
// Remainders are read one token at a time, so each token's data is contiguous: its int4 values, then its bf16 scales.
#pragma once

#include "kernels/matrix.h"
#include "kernels/sampling.h"

namespace ampflash {

struct Remainders {
  static constexpr int kGroupSize = rounded_format(Codec::kInt4).group_size;
  // The 16 in 16 * high + low. So a group's scale in the coarse matrix is 16 times its scale in the remainders.
  static constexpr int kLowLevels = 16;

  const std::byte* rows = nullptr;
  int inputs = 0;  // 0 if the table has no remainders

  [[nodiscard]] AMPFLASH_HOST_DEVICE int groups() const { return ceil_div(inputs, kGroupSize); }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int scales_offset() const { return groups() * kTileWordRows * 4; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int64_t row_bytes() const { return round_up(scales_offset() + groups() * 2, 32); }

  // A token's 4-bit values, eight to a 32-bit word. code_shift() gives each value's bit offset in its word.
  [[nodiscard]] AMPFLASH_HOST_DEVICE const uint32_t* words(TokenId token) const {
    return reinterpret_cast<const uint32_t*>(rows + token * row_bytes());
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE Bf16 scale(TokenId token, int group) const {
    return reinterpret_cast<const Bf16*>(rows + token * row_bytes() + scales_offset())[group];
  }
  // The correction for one weight: its 8-bit value minus its value in the coarse int4 matrix.
  [[nodiscard]] AMPFLASH_HOST_DEVICE float value(TokenId token, int input) const {
    const auto low = static_cast<int>(words(token)[input / 8] >> code_shift(4, input % 8) & 0xfU);
    return static_cast<float>(low - dither(input)) * to_float(scale(token, input / kGroupSize));
  }

  AMPFLASH_HOST_DEVICE static constexpr int dither(int input) {
    return static_cast<int>(mix_bits(mix_bits(input + 1)) >> 60);
  }

  // Returns (code & 15) - 8 as a float. Placing the four bits in the mantissa of 2^23 avoids an integer-to-float
  // conversion.
  AMPFLASH_HOST_DEVICE static float int4_level(uint32_t code) {
    return std::bit_cast<float>((code & 0xfU) | 0x4b000000U) - (0x1p23F + kSymmetricInt4Zero);
  }
};

}  // namespace ampflash
