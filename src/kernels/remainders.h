// An embedding table or LM head in 8 bits, split into two int4 matrices: a coarse one, and the remainders.
//
// A weight is rounded to scale * level, with a level from -128 to 112. Its input's dither, a pseudo-random number from
// 0 to 15, is added before the split: level + dither = 16 * high + low. The coarse matrix holds `high`, and the
// remainders hold `low`. The dither cancels when they are added up. Without it, the weights could make the coarse
// matrix's errors add up, and refinement.h could not bound them.
//
// Remainders are read for one token at a time, so each token's are contiguous: all its codes, then its bf16 scales.
#pragma once

#include "kernels/matrix.h"
#include "kernels/sampling.h"

namespace ampflash {

struct Remainders {
  static constexpr int kGroupSize = rounded_format(Codec::kInt4).group_size;
  static constexpr int kLowLevels = 16;  // also the ratio of the coarse matrix's scales to the remainders'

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
  // What the coarse matrix lacks of a weight.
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
