#include "weights/rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace ampflash {
namespace {

template <Codec kCodec>
RoundedGroup round_to(std::span<const uint32_t> pairs) {
  constexpr MatrixFormat kFormat = rounded_format(kCodec);
  constexpr int kHalfRange = 1 << (kFormat.bits() - 1);
  std::array<uint16_t, kFormat.group_size> weights;
  std::memcpy(weights.data(), pairs.data(), sizeof(weights));

  // With the sign moved to the lowest bit, bf16 values are ordered by magnitude. Flipping the highest makes the
  // comparison a signed one, which every x86-64 can vectorise.
  int16_t largest = INT16_MIN;
  for (const uint16_t bits : weights) largest = std::max(largest, static_cast<int16_t>(std::rotl(bits, 1) ^ 0x8000));
  // The extreme weight takes the lowest code, which has no positive twin. So a scale may be negative.
  const float extreme = to_float(Bf16{std::rotr(static_cast<uint16_t>(largest ^ 0x8000), 1)});
  RoundedGroup group{.scale = to_bf16(extreme / -kHalfRange)};
  const float inverse = std::isnormal(to_float(group.scale)) ? 1 / to_float(group.scale) : 0;

  std::array<uint32_t, kFormat.group_size> codes;
  for (size_t i = 0; i < codes.size(); ++i) {
    // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the low bits.
    constexpr float kRounder = 0x1.8p23F;
    const int level =
        std::bit_cast<int>(to_float(Bf16{weights[i]}) * inverse + kRounder) - std::bit_cast<int>(kRounder);
    const int code = std::clamp(level, -kHalfRange, kHalfRange - 1) + (kCodec == Codec::kInt4 ? kSymmetricInt4Zero : 0);
    codes[i] = code & (2 * kHalfRange - 1);
  }
  for (int row = 0; row < kTileWordRows; ++row) {
    for (int input = 0; input < kFormat.word_inputs(); ++input) {
      group.words[row] |= codes[row * kFormat.word_inputs() + input] << code_shift(kFormat.bits(), input);
    }
  }
  return group;
}

}  // namespace

RoundedGroup round_group(std::span<const uint32_t> pairs, Codec codec) {
  return codec == Codec::kInt4 ? round_to<Codec::kInt4>(pairs) : round_to<Codec::kInt8>(pairs);
}

}  // namespace ampflash
