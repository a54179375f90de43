// The tile layout of weights that a GGUF file stores in ggml's block types (Q4_K and its relatives). One parametrised
// layout holds them all exactly. See kernels/matrix.h for how tiles make up a matrix.
//
//   weight = group's scale * level + group's minimum        level = code - zero, or kIq4Levels[code]
//
// A tile has 128 outputs, and 128 inputs with up to 5 bits or else 64. Its arrays are in the order in which a thread
// block reads them: thread t holds four outputs, 4 * (t / 4) on, and inputs 2q, 2q + 1, 2q + 8 and 2q + 9 of every 16,
// where q = t % 4 is its quarter. It also decodes the scales of the tile's group q.
//
//   codes            planes of uint32 [32][4 quarters][4 outputs]. With 8 bits, a plane holds 16 inputs. Otherwise a
//                    plane holds the low four bits of 32 inputs, and one last plane all the tile's higher bits.
// With one level of scales:
//   scales           fp16 [32][groups][4 outputs]
//   minimums         the same, if there are any
// With two levels, a group's scale is the output's scale times the group's factor, and likewise its minimum:
//   scales           fp16 [128]
//   factors          int8 [32][4 groups][4 outputs]
//   minimums         fp16 [128], if there are any. Both kinds of factor then have six bits, unsigned.
//   minimum factors  their low four bits, uint16 [32][4 groups]. Their top two are in the top of `factors`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numbers.h"

namespace ampflash {

// The 16 levels of IQ4_NL and IQ4_XS, one to a byte, from the lowest byte on: -127, -104, ... -10, and 1, 13, ... 113.
inline constexpr uint64_t kIq4NegativeLevels = 0xf6eaddcfbfad9881;
inline constexpr uint64_t kIq4PositiveLevels = 0x7159453526190d01;

struct GgmlFormat {
  static constexpr int kOutputs = 128;
  static constexpr int kPlaneBytes = kOutputs * 4 * 4;
  static constexpr int kInt8GroupSize = 32;  // how many activations share a scale in Arithmetic::kInt8

  uint8_t bits = 0;   // 4, 5, 6 or 8
  uint8_t reach = 0;  // no level has a greater magnitude
  bool two_levels = false;
  bool has_minimums = false;
  bool has_table = false;

  bool operator==(const GgmlFormat&) const = default;

  [[nodiscard]] constexpr bool is_wide() const { return bits > 5; }
  [[nodiscard]] constexpr int tile_inputs() const { return is_wide() ? 64 : 128; }
  [[nodiscard]] constexpr int group_size() const { return bits == 6 ? 16 : 32; }
  [[nodiscard]] constexpr int groups() const { return bits == 8 ? 2 : 4; }
  [[nodiscard]] constexpr int zero() const { return has_minimums ? 0 : 1 << (bits - 1); }
  [[nodiscard]] constexpr int planes() const { return tile_inputs() * bits / 128; }

  [[nodiscard]] constexpr int scales_offset() const { return planes() * kPlaneBytes; }
  [[nodiscard]] constexpr int factors_offset() const { return scales_offset() + kOutputs * 2; }
  [[nodiscard]] constexpr int minimums_offset() const {
    return scales_offset() + kOutputs * (two_levels ? 2 + 4 : 2 * groups());
  }
  [[nodiscard]] constexpr int minimum_factors_offset() const { return minimums_offset() + kOutputs * 2; }
  [[nodiscard]] constexpr int tile_bytes() const {
    return minimums_offset() + (has_minimums ? kOutputs * (two_levels ? 2 + 2 : 2 * groups()) : 0);
  }

  // An element's index in an array of the shape [32][count][4 outputs].
  static constexpr int index_of(int output, int middle, int count = 4) {
    return (output / 4 * count + middle) * 4 + output % 4;
  }
  // Where an output's four bits lie in a word of `minimum factors`. In this order, one shift spreads them over bytes.
  static constexpr int minimum_factor_shift(int output) { return output % 2 * 8 + output % 4 / 2 * 4; }

  struct CodePlace {
    int quarter;
    int plane;
    int shift;
    int high_shift;  // of the fifth and sixth bits, in the last plane
  };

  [[nodiscard]] constexpr CodePlace place_of(int input) const {
    const int quarter = input % 8 / 2;
    const int sixteen = input / 16;
    const int byte = input % 2 * 2 + input % 16 / 8;  // so that one mask extracts two consecutive inputs
    if (bits == 8) return {quarter, sixteen, 8 * byte, 0};
    // A byte permutation looks up four levels at once, and takes their codes from consecutive nibbles.
    const int shift = has_table ? sixteen % 2 * 16 + 4 * byte : sixteen % 2 * 4 + 8 * byte;
    return {quarter, sixteen / 2, shift, 8 * byte + sixteen * (bits - 4)};
  }

  // A code, from its word in its own plane and in the last. `Word` may be a vector.
  template <typename Word>
  [[nodiscard, gnu::always_inline]] constexpr Word code_at(const CodePlace& place, const Word& own,
                                                           const Word& last) const {
    if (bits == 8) return own >> place.shift & 0xffU;
    return (own >> place.shift & 15U) | (last >> place.high_shift & ((1U << (bits - 4)) - 1)) << 4;
  }

  [[nodiscard]] constexpr int level(uint32_t code) const {
    if (!has_table) return static_cast<int>(code) - zero();
    return static_cast<int8_t>((code < 8 ? kIq4NegativeLevels : kIq4PositiveLevels) >> (code % 8 * 8));
  }
};

// The formats of the types that make up most files. They have GPU kernels of their own.
inline constexpr GgmlFormat kQ4K{.bits = 4, .reach = 15, .two_levels = true, .has_minimums = true};
inline constexpr GgmlFormat kQ5K{.bits = 5, .reach = 31, .two_levels = true, .has_minimums = true};
inline constexpr GgmlFormat kQ6K{.bits = 6, .reach = 32, .two_levels = true};
inline constexpr GgmlFormat kIq4Xs{.bits = 4, .reach = 127, .two_levels = true, .has_table = true};

// Both are exact: an fp16 times a factor of up to eight bits fits in a float.
struct GgmlGroup {
  float scale = 0;
  float minimum = 0;
};

AMPFLASH_HOST_DEVICE inline GgmlGroup ggml_group(const GgmlFormat& format, const std::byte* tile, int output,
                                                 int group) {
  const int index = GgmlFormat::index_of(output, group, format.groups());
  const auto half_at = [&](int offset) {
    return to_float(reinterpret_cast<const Fp16*>(tile + offset)[format.two_levels ? output : index]);
  };
  const GgmlGroup stored{half_at(format.scales_offset()), format.has_minimums ? half_at(format.minimums_offset()) : 0};
  if (!format.two_levels) return stored;
  const auto factor = static_cast<uint8_t>(tile[format.factors_offset() + index]);
  if (!format.has_minimums) return {stored.scale * static_cast<float>(static_cast<int8_t>(factor))};
  const int nibbles = reinterpret_cast<const uint16_t*>(tile + format.minimum_factors_offset())[index / 4];
  const int minimum_factor = (nibbles >> GgmlFormat::minimum_factor_shift(output) & 15) | factor >> 6 << 4;
  return {stored.scale * static_cast<float>(factor & 63), stored.minimum * static_cast<float>(minimum_factor)};
}

AMPFLASH_HOST_DEVICE inline float ggml_weight(const GgmlFormat& format, const std::byte* tile, int output, int input) {
  const GgmlFormat::CodePlace place = format.place_of(input);
  const auto word_in = [&](int plane) {
    return reinterpret_cast<const uint32_t*>(
        tile + plane * GgmlFormat::kPlaneBytes)[GgmlFormat::index_of(output, place.quarter)];
  };
  const int level = format.level(format.code_at(place, word_in(place.plane), word_in(format.planes() - 1)));
  const GgmlGroup group = ggml_group(format, tile, output, input / format.group_size());
  return group.scale * static_cast<float>(level) + group.minimum;
}

}  // namespace ampflash
