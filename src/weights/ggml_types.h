// ggml's block types, as GGUF files store them. They are read 32 weights at a time, into one common form.
#pragma once

#include <array>
#include <string_view>

#include "kernels/ggml_tile.h"

namespace ampflash {

using Codes16 = uint8_t __attribute__((vector_size(16)));

// A slab is 32 consecutive weights of one output channel. kernels/ggml_tile.h explains the fields' names.
struct GgmlSlab {
  static constexpr int kInputs = 32;

  std::array<Codes16, 2> codes;
  Fp16 scale;
  Fp16 minimum{};
  std::array<int8_t, 2> factors{1, 1};  // multiply `scale`: [0] for weights 0 to 15, and [1] for 16 to 31
  uint8_t minimum_factor = 1;

  [[nodiscard]] float weight(const GgmlFormat& format, int input) const {
    return to_float(scale) * static_cast<float>(factors[input / 16] * format.level(codes[input / 16][input % 16])) +
           to_float(minimum) * static_cast<float>(minimum_factor);
  }
};

struct GgmlType {
  std::string_view name;
  int block_bytes;
  GgmlFormat format;
  GgmlSlab (*read)(const uint8_t* block, int index);

  [[nodiscard]] int block_inputs() const { return format.two_levels ? 256 : GgmlSlab::kInputs; }
  // The block that holds weights 32 * index to 32 * index + 31 of the output channel whose blocks start at `row`.
  [[nodiscard]] const uint8_t* block_of(const std::byte* row, size_t index) const {
    return reinterpret_cast<const uint8_t*>(row) + (format.two_levels ? index / 8 : index) * block_bytes;
  }
  [[nodiscard]] GgmlSlab slab(const std::byte* row, size_t index) const {
    return read(block_of(row, index), static_cast<int>(index % 8));
  }
};

// Q4_0 is plain symmetric int4 in groups of 32.
inline constexpr GgmlFormat kQ40{.bits = 4, .reach = 8};

// Null unless `name` is a supported block type, such as "Q4_K".
const GgmlType* find_ggml_type(std::string_view name);

}  // namespace ampflash
