#include "weights/rounding.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "kernels/int8_rows.h"
#include "kernels/operations.h"

namespace ampflash {
namespace {

template <Codec kCodec>
using Weights = std::array<uint16_t, rounded_format(kCodec).group_size>;

template <Codec kCodec>
Weights<kCodec> weights_of(std::span<const uint32_t> pairs) {
  Weights<kCodec> weights;
  std::memcpy(weights.data(), pairs.data(), sizeof(weights));
  return weights;
}

template <Codec kCodec>
struct Levels {
  std::array<int, rounded_format(kCodec).group_size> of;
  Bf16 scale;
};

template <Codec kCodec>
Levels<kCodec> levels_at(const Weights<kCodec>& weights, float scale, int lowest, int highest) {
  Levels<kCodec> levels;
  levels.scale = to_bf16(scale);
  const float inverse = std::isnormal(to_float(levels.scale)) ? 1 / to_float(levels.scale) : 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    const int level =
        std::bit_cast<int>(to_float(Bf16{weights[i]}) * inverse + kIntegerShift) - std::bit_cast<int>(kIntegerShift);
    levels.of[i] = std::clamp(level, lowest, highest);
  }
  return levels;
}

template <Codec kCodec>
Levels<kCodec> nearest_levels(const Weights<kCodec>& weights) {
  constexpr int kHalfRange = 1 << (rounded_format(kCodec).bits() - 1);
  // Finds the weight of largest magnitude with a signed 16-bit max, which SSE2 can vectorise. The rotation moves the
  // sign to the lowest bit, so that bf16 values compare by magnitude. The XOR converts unsigned order to signed.
  int16_t largest = INT16_MIN;
  for (const uint16_t bits : weights) largest = std::max(largest, static_cast<int16_t>(std::rotl(bits, 1) ^ 0x8000));
  // The weight of largest magnitude maps to the most negative level (-8 for int4), since that level has no positive
  // counterpart and would otherwise go unused. The scale is therefore negative when that weight is positive.
  const float extreme = to_float(Bf16{std::rotr(static_cast<uint16_t>(largest ^ 0x8000), 1)});
  return levels_at<kCodec>(weights, extreme / -kHalfRange, -kHalfRange, kHalfRange - 1);
}

// Quantizes one group of weights to 8-bit integers, and adds each input channel's pseudo-random offset (0 to 15). The
// LM head first computes logits from the high four bits alone. The offset makes the low four bits random, so that the
// error of leaving them out can be bounded.
Levels<Codec::kInt4> dithered_levels(std::span<const uint32_t> pairs, int group) {
  constexpr int kLowest = INT8_MIN;
  constexpr int kHighest = INT8_MAX - (Remainders::kLowLevels - 1);
  static const auto dithers = [] {
    std::array<uint8_t, kMaxHiddenSize> all{};
    for (int input = 0; input < kMaxHiddenSize; ++input) all[input] = Remainders::dither(input);
    return all;
  }();
  const Weights<Codec::kInt4> weights = weights_of<Codec::kInt4>(pairs);
  // Find the largest magnitude among the positive weights, and among the negative ones. Read as int16, positive bf16
  // values keep their order and negative ones are below 0. Flipping the sign bit swaps those roles.
  int16_t positive = 0;
  int16_t negative = 0;
  for (const uint16_t bits : weights) {
    positive = std::max(positive, static_cast<int16_t>(bits));
    negative = std::max(negative, static_cast<int16_t>(bits ^ 0x8000));
  }
  const float larger = to_float(Bf16{static_cast<uint16_t>(std::max(positive, negative))});
  const float smaller = to_float(Bf16{static_cast<uint16_t>(std::min(positive, negative))});
  const float step = std::max(larger / -kLowest, smaller / kHighest);
  auto levels = levels_at<Codec::kInt4>(weights, positive > negative ? -step : step, kLowest, kHighest);
  const uint8_t* of_group = &dithers.at(size_t{Remainders::kGroupSize} * group);
  for (size_t i = 0; i < weights.size(); ++i) levels.of[i] += of_group[i];
  return levels;
}

template <Codec kCodec>
RoundedGroup packed(const Levels<kCodec>& levels) {
  constexpr MatrixFormat kFormat = rounded_format(kCodec);
  constexpr int kZero = kCodec == Codec::kInt4 ? kSymmetricInt4Zero : 0;
  RoundedGroup group{.scale = levels.scale};
  for (int row = 0; row < kTileWordRows; ++row) {
    for (int input = 0; input < kFormat.word_inputs(); ++input) {
      const uint32_t code = (levels.of[row * kFormat.word_inputs() + input] + kZero) & ((1 << kFormat.bits()) - 1);
      group.words[row] |= code << code_shift(kFormat.bits(), input);
    }
  }
  return group;
}

}  // namespace

RoundedGroup round_group(std::span<const uint32_t> pairs, Codec codec) {
  switch (codec) {
    case Codec::kInt4:
      return packed(nearest_levels<Codec::kInt4>(weights_of<Codec::kInt4>(pairs)));
    case Codec::kInt8:
      return packed(nearest_levels<Codec::kInt8>(weights_of<Codec::kInt8>(pairs)));
    case Codec::kFp8:
    case Codec::kBf16:
    case Codec::kGgml:
      break;
  }
  throw std::logic_error("weights are rounded only to int4 or int8");
}

RoundedGroup round_coarse_group(std::span<const uint32_t> pairs, int group) {
  Levels<Codec::kInt4> levels = dithered_levels(pairs, group);
  for (int& level : levels.of) level >>= 4;
  levels.scale = to_bf16(to_float(levels.scale) * Remainders::kLowLevels);
  return packed(levels);
}

void round_remainders(std::span<const uint32_t> pairs, const Remainders& shape, std::byte* row) {
  for (size_t index = 0; index < static_cast<size_t>(shape.groups()); ++index) {
    auto levels = dithered_levels(pairs.subspan(index * Remainders::kGroupSize / 2), static_cast<int>(index));
    for (int& level : levels.of) level = (level & 0xf) - kSymmetricInt4Zero;
    const RoundedGroup group = packed(levels);
    std::memcpy(row + index * sizeof(group.words), group.words.data(), sizeof(group.words));
    std::memcpy(row + shape.scales_offset() + index * sizeof(Bf16), &group.scale, sizeof(Bf16));
  }
}

}  // namespace ampflash
