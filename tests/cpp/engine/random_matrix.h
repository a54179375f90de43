#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "every_backend.h"

namespace ampflash::testing {

inline constexpr MatrixFormat kSymmetricInt4{Codec::kInt4, 128, false, false};
inline constexpr MatrixFormat kAsymmetricInt4{Codec::kInt4, 32, true, false};
inline constexpr MatrixFormat kAsymmetricInt8{Codec::kInt8, 32, true, false};
inline constexpr MatrixFormat kFp8Format{Codec::kFp8, 64, false, true};
inline constexpr auto kFormats = std::to_array<MatrixFormat>({{Codec::kBf16},
                                                              kSymmetricInt4,
                                                              {Codec::kInt4, 128, true, true},
                                                              {Codec::kInt4, 64, true, false},
                                                              {Codec::kInt4, 32, false, true},
                                                              kAsymmetricInt4,
                                                              rounded_format(Codec::kInt8),
                                                              kAsymmetricInt8,
                                                              kFp8Format});
inline constexpr auto kInt4Formats = std::span(kFormats).subspan(1, 5);

inline double e4m3_value(int8_t code) {
  const int exponent = code >> 3 & 15;
  const double magnitude = exponent == 0 ? (code & 7) * 0x1p-9 : (1 + (code & 7) / 8.0) * (1 << exponent) / 128;
  return code < 0 ? -magnitude : magnitude;
}

// A random weight matrix in the kernels' tiled layout, with an independent decoder for computing reference results.
class RandomMatrix {
 public:
  RandomMatrix(int outputs, int inputs, const MatrixFormat& format, std::mt19937& random)
      : shape{nullptr, outputs, inputs, format}, tiles(shape.strips() * shape.strip_bytes() / 2) {
    // Int8 values are 16 times as large as int4's, so smaller scales keep the weights similar in size.
    const float largest = format.codec == Codec::kInt8 && format.group_size == 32 ? 0.003F : 0.05F;
    std::uniform_real_distribution value(-largest, largest);
    const size_t tile_size = format.tile_bytes() / 2;
    for (size_t i = 0; i < tiles.size(); ++i) {
      const auto byte = static_cast<int>(i % tile_size * 2);
      const bool is_scale = byte >= kTileCodeBytes && byte < format.zeros_offset();
      tiles[i] = format.codec == Codec::kBf16 || (is_scale && format.bf16_scales) ? to_bf16(value(random)).bits
                 : is_scale                                                       ? to_fp16(value(random)).bits
                                                                                  : static_cast<uint16_t>(random());
    }
  }

  [[nodiscard]] double weight(int output, int input) const {
    const MatrixFormat& format = shape.format;
    const size_t tile = size_t{1} * (output / kStripOutputs) * shape.steps() + input / format.tile_inputs();
    const uint16_t* halves = &tiles[tile * format.tile_bytes() / 2];
    const int column = output % kStripOutputs;
    const int within = input % format.tile_inputs();
    const uint16_t half = halves[(within / format.word_inputs() * kStripOutputs + column) * 2 + input % 2];
    if (format.codec == Codec::kBf16) return to_float(Bf16{half});
    const int group = within / format.group_size * kStripOutputs + column;
    const uint16_t scale_bits = halves[kTileCodeBytes / 2 + group];
    const double scale = format.bf16_scales ? to_float(Bf16{scale_bits}) : to_float(Fp16{scale_bits});
    const auto byte = static_cast<int8_t>(half >> (input % 4 / 2 * 8));
    if (format.codec == Codec::kFp8) return e4m3_value(byte) / 256 * scale;
    if (format.codec == Codec::kInt8) {
      const int zero = format.has_zeros ? halves[(format.zeros_offset() + group) / 2] >> (group % 2 * 8) : 0;
      return (byte - static_cast<int8_t>(zero)) * scale;
    }
    const int zero = format.has_zeros ? halves[format.zeros_offset() / 2 + group / 4] >> (group % 4 * 4) & 15 : 8;
    const double centred = (half >> (input % 8 / 2 * 4) & 15) - zero;
    return centred * scale;
  }

  struct Dot {
    double sum = 0;
    double norm = 0;  // the Euclidean norm of the dot product's terms
  };

  [[nodiscard]] Dot dot(int output, const std::vector<double>& row) const {
    Dot dot;
    for (int input = 0; input < shape.inputs; ++input) {
      const double term = weight(output, input) * row[input];
      dot.sum += term;
      dot.norm += term * term;
    }
    return {dot.sum, std::sqrt(dot.norm)};
  }

  // A row of activations as the matmul sees it: in int8, each group is rounded to multiples of its peak / 127.
  [[nodiscard]] std::vector<double> taken(const Bf16* row, Arithmetic arithmetic = Arithmetic::kBf16) const {
    std::vector<double> values(shape.inputs);
    std::transform(row, row + shape.inputs, values.begin(), [](Bf16 value) { return to_float(value); });
    if (arithmetic != Arithmetic::kInt8 || shape.format.codec != Codec::kInt4) return values;
    for (int first = 0; first < shape.inputs; first += shape.format.group_size) {
      const auto group = std::span(values).subspan(first, std::min(shape.format.group_size, shape.inputs - first));
      const auto step =
          static_cast<float>(std::abs(std::ranges::max(group, {}, [](double x) { return std::abs(x); })) / 127);
      for (double& value : group)
        value = step == 0 ? 0 : std::nearbyint(static_cast<float>(value) / step) * double{step};
    }
    return values;
  }

  // Sets bytes `first_byte` to `end_byte` of every `every`-th weight tile to the 16-bit pattern `bits`.
  void fill(int first_byte, int end_byte, uint16_t bits, int every = 1) {
    const std::ptrdiff_t tile_size = shape.format.tile_bytes() / 2;
    for (std::ptrdiff_t tile = 0; tile < std::ssize(tiles); tile += every * tile_size) {
      std::fill_n(tiles.begin() + tile + first_byte / 2, (end_byte - first_byte) / 2, bits);
    }
  }

  [[nodiscard]] Matrix on(const DeviceArray<uint16_t>& device) const {
    return {device.buffer.get(), shape.outputs, shape.inputs, shape.format};
  }

  Matrix shape;
  std::vector<uint16_t> tiles;
};

}  // namespace ampflash::testing
