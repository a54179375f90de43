// The tiled layout to which the weights of every checkpoint format are repacked at load, on every back end.
//
// A matrix is cut into strips of 128 outputs, and each strip into tiles along the inputs. Tiles and strips are stored
// consecutively, so a matmul reads memory sequentially. The last strip and each strip's last tile are padded with
// zeros. A tile holds:
//
//   codes   uint32 [16][128]       word [r][o] packs output o's weights for the r-th run of consecutive inputs
//   scales  16-bit [groups][128]   all codecs but bf16
//   zeros   codes  [groups][128]   asymmetric integers only
//
// A code is a weight as stored. To dequantize: weight = scale * (code - zero). Symmetric int4 has the zero point 8.
// Int8 codes and zero points are signed. For FP8, fp8_level(code) takes the place of code - zero.
//
// Tiles of Codec::kGgml have another layout, in kernels/ggml_tile.h.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/numbers.h"
#include "kernels/ggml_tile.h"

namespace ampflash {

inline constexpr int kStripOutputs = GgmlFormat::kOutputs;
inline constexpr int kTileWordRows = 16;
inline constexpr int kTileCodeBytes = kStripOutputs * kTileWordRows * 4;
inline constexpr int kSymmetricInt4Zero = 8;

enum class Codec : uint8_t { kInt4, kInt8, kBf16, kFp8, kGgml };

// FP8 (E4M3) weights are decoded by shifting their bits into an fp16, which gives the true value / 256. The stored
// scales are multiplied by 256 to compensate. That also keeps very small scales from becoming fp16 subnormals.
inline constexpr float kFp8Divisor = 256;

inline float fp8_level(uint32_t code) {
  return to_float(Fp16{static_cast<uint16_t>((code & 0x80U) << 8 | (code & 0x7fU) << 7)});
}

// The bit offset of the `input`-th quantized weight in a 32-bit word. Weights 2i and 2i + 1 lie 16 bits apart, so that
// one mask extracts both as the two halves of an mma operand register.
AMPFLASH_HOST_DEVICE constexpr int code_shift(int bits, int input) { return bits * (input / 2) + 16 * (input % 2); }

struct MatrixFormat {
  Codec codec = Codec::kBf16;
  // How many inputs share a scale. Int4: 32, 64 or 128. Int8: 32, or also 64 if `has_zeros` is false. FP8: 64. Bf16: 0.
  int group_size = 0;
  bool has_zeros = false;
  // If false, the scales are fp16. Both types are supported because converting a checkpoint's scales from one to the
  // other would lose range or precision.
  bool bf16_scales = false;
  // For Codec::kGgml, this replaces `group_size`, `has_zeros` and `bf16_scales`. Of the functions below, only bits(),
  // tile_inputs() and tile_bytes() are then valid.
  GgmlFormat ggml;

  [[nodiscard]] AMPFLASH_HOST_DEVICE constexpr int bits() const {
    switch (codec) {
      case Codec::kInt4:
        return 4;
      case Codec::kBf16:
        return 16;
      case Codec::kGgml:
        return ggml.bits;
      case Codec::kInt8:
      case Codec::kFp8:
        break;
    }
    return 8;
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE constexpr int word_inputs() const { return 32 / bits(); }
  [[nodiscard]] AMPFLASH_HOST_DEVICE constexpr int tile_inputs() const {
    return codec == Codec::kGgml ? ggml.tile_inputs() : kTileWordRows * word_inputs();
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE constexpr int groups() const {
    return group_size == 0 ? 0 : tile_inputs() / group_size;
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE constexpr int zeros_offset() const {
    return kTileCodeBytes + groups() * kStripOutputs * 2;
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE constexpr int tile_bytes() const {
    if (codec == Codec::kGgml) return ggml.tile_bytes();
    return zeros_offset() + (has_zeros ? groups() * kStripOutputs * bits() / 8 : 0);
  }
};

// The format used when 16-bit weights are quantized at load: symmetric, with one bf16 scale per output in each tile.
constexpr MatrixFormat rounded_format(Codec codec) {
  return {codec, codec == Codec::kBf16 ? 0 : MatrixFormat{codec}.tile_inputs(), false, true};
}

inline constexpr int32_t kNoInput = -1;

struct Matrix {
  const std::byte* tiles = nullptr;
  int outputs = 0;  // `outputs` and `inputs` are multiples of 8
  int inputs = 0;
  MatrixFormat format;
  // GPTQ's act-order: the weights' input channels are stored sorted by quantization group, so the activations must be
  // permuted to match. Stored input i multiplies activation order[i], or zero if order[i] is kNoInput. `ordered_inputs`
  // is the length of `order`, and 0 without act-order. Act-order matrices never use int8 activations.
  int ordered_inputs = 0;
  const int32_t* order = nullptr;
  // In a GGUF file, the modules that are fused into a matrix may have different types. The matrix then consists of
  // `part_count` matrices, stored one after another from `tiles`. Its own `format` and tile() are then invalid.
  struct Part {
    int outputs = 0;
    MatrixFormat format;
  };
  static constexpr int kMostParts = 4;
  std::array<Part, kMostParts> parts{};
  uint8_t part_count = 0;
  // True if part 0 is an MLP's gate projection and part 1 its up projection. The epilogue must then be a gated one.
  bool parts_are_gate_and_up = false;

  [[nodiscard]] AMPFLASH_HOST_DEVICE int tiled_inputs() const { return ordered_inputs > 0 ? ordered_inputs : inputs; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int strips() const { return ceil_div(outputs, kStripOutputs); }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int steps() const { return ceil_div(tiled_inputs(), format.tile_inputs()); }
  [[nodiscard]] AMPFLASH_HOST_DEVICE size_t strip_bytes() const {
    return static_cast<size_t>(steps()) * format.tile_bytes();
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE const std::byte* tile(int strip, int step) const {
    return tiles + strip * strip_bytes() + static_cast<size_t>(step) * format.tile_bytes();
  }
  [[nodiscard]] size_t bytes() const {
    size_t sum = part_count == 0 ? strips() * strip_bytes() : 0;
    for (int index = 0; index < part_count; ++index) sum += part(index).strips() * part(index).strip_bytes();
    return sum;
  }
  [[nodiscard]] Matrix first_outputs(int count) const {
    Matrix first = *this;
    first.outputs = count;
    return first;
  }
  // Returns part `index` as a matrix of its own. If first_outputs() has shortened this matrix, the part keeps only the
  // outputs that remain, which may be none. A matrix without parts is its own part 0.
  [[nodiscard]] Matrix part(int index) const {
    if (part_count == 0) return *this;
    size_t offset = 0;
    int left = outputs;
    for (int before = 0; before < index; ++before) {
      const Matrix skipped{nullptr, parts[before].outputs, inputs, parts[before].format};
      offset += skipped.strips() * skipped.strip_bytes();
      left -= skipped.outputs;
    }
    return {tiles == nullptr ? nullptr : tiles + offset, std::clamp(left, 0, parts[index].outputs), inputs,
            parts[index].format};
  }
  // The matrix to use once the activations have been permuted by `order`.
  [[nodiscard]] Matrix without_order() const { return {tiles, outputs, tiled_inputs(), format}; }
};

}  // namespace ampflash
