// The tile layout of weights that a GGUF file stores in ggml's block types (Q4_K and its relatives). One parametrised
// layout holds them all exactly. See kernels/matrix.h for how tiles make up a matrix.
//
//   weight = group's scale * level + group's minimum        level = code - zero(), or with `has_table`, table[code]
//
// A tile has 128 outputs. It has 128 inputs if a code has 4 or 5 bits, and 64 inputs if it has 6 or 8. A group is a run
// of inputs that share a scale. The tile's arrays are in the order in which a thread block reads them. Thread t holds
// outputs 4 * (t / 4) to 4 * (t / 4) + 3. Of every 16 inputs it holds 2q, 2q + 1, 2q + 8 and 2q + 9, where q = t % 4 is
// called its quarter. It also decodes the scales of group q of the tile's four groups, or of group q / 2 with 8-bit
// codes, where a tile has only two. Below, [32] is indexed by output / 4.
//
//   codes            planes, each uint32 [32][4 quarters][4 outputs]. With 8-bit codes, a plane holds 16 inputs.
//                    Otherwise a plane holds the low four bits of 32 inputs. The fifth and sixth bits of all the tile's
//                    codes, if they have any, are in one last plane.
// Then, without `two_levels`:
//   scales           fp16 [32][groups][4 outputs]
//   minimums         the same, if there are any
// Or with `two_levels`, where a group's scale is its output's scale times a factor, and likewise its minimum:
//   scales           fp16 [128]
//   factors          int8 [32][4 groups][4 outputs]
//   minimums         fp16 [128], if there are any. The factors of scales and of minimums are then 6-bit unsigned.
//   minimum factors  uint16 [32][4 groups], each with the low four bits of four outputs' factors. A factor's other two
//                    bits are bits 6 and 7 of the matching byte of `factors`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numbers.h"

namespace ampflash {

// The table of IQ4_NL and IQ4_XS: 16 levels as signed bytes, with the lowest byte first. Codes 0 to 7 mean -127, -104,
// ... -10, and codes 8 to 15 mean 1, 13, ... 113.
inline constexpr uint64_t kIq4NegativeLevels = 0xf6eaddcfbfad9881;
inline constexpr uint64_t kIq4PositiveLevels = 0x7159453526190d01;

struct GgmlFormat {
  static constexpr int kOutputs = 128;
  static constexpr int kPlaneBytes = kOutputs * 4 * 4;
  static constexpr int kInt8GroupSize = 32;  // how many activations share a scale in Arithmetic::kInt8

  uint8_t bits = 0;   // 4, 5, 6 or 8
  uint8_t reach = 0;  // the largest magnitude that a level can have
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

  // The index of element [output / 4][middle][output % 4] in one of the tile's arrays, whose shape is
  // [32][count][4 outputs]. `middle` is a quarter in a plane of codes, and a group in the other arrays.
  static constexpr int index_of(int output, int middle, int count = 4) {
    return (output / 4 * count + middle) * 4 + output % 4;
  }
  // The position of an output's four bits in its uint16 word of `minimum factors`. This order lets a kernel move output
  // i's bits to byte i with (word | word << 12) & 0x0f0f0f0f.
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
    // Inputs 2q and 2q + 1 take the same place in the word's two 16-bit halves, so that one mask extracts both.
    const int byte = input % 2 * 2 + input % 16 / 8;
    if (bits == 8) return {quarter, sixteen, 8 * byte, 0};
    // With a table, the GPU looks up four levels with one byte-permute instruction, which needs their four codes in
    // consecutive nibbles.
    const int shift = has_table ? sixteen % 2 * 16 + 4 * byte : sixteen % 2 * 4 + 8 * byte;
    return {quarter, sixteen / 2, shift, 8 * byte + sixteen * (bits - 4)};
  }

  // Extracts the code at `place`. `own` is its word in plane `place.plane`, and `last` is the matching word in the last
  // plane, which has any fifth and sixth bits. `Word` may be a SIMD vector.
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

// The formats of the ggml types that most GGUF files consist of. Each has GPU kernels specialised for it.
inline constexpr GgmlFormat kQ4K{.bits = 4, .reach = 15, .two_levels = true, .has_minimums = true};
inline constexpr GgmlFormat kQ5K{.bits = 5, .reach = 31, .two_levels = true, .has_minimums = true};
inline constexpr GgmlFormat kQ6K{.bits = 6, .reach = 32, .two_levels = true};
inline constexpr GgmlFormat kIq4Xs{.bits = 4, .reach = 127, .two_levels = true, .has_table = true};

// One group's scale and minimum for one output. Neither is rounded, since a float holds the product of an fp16 and a
// factor of up to eight bits exactly.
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
