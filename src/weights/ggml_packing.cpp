#include "weights/ggml_packing.h"

#include <emmintrin.h>

#include <algorithm>

#include "weights/ggml_types.h"

namespace ampflash {
namespace {

using Words = uint32_t __attribute__((vector_size(16)));

// Sorts 16 inputs' codes into a word for each quarter q (see kernels/ggml_tile.h). The bytes of word q are the codes of
// inputs 2q, 2q + 8, 2q + 1 and 2q + 9, as GgmlFormat::place_of() requires.
Words by_quarter(Codes16 codes) {
  const auto bytes = std::bit_cast<__m128i>(codes);
  return std::bit_cast<Words>(_mm_unpacklo_epi8(bytes, _mm_srli_si128(bytes, 8)));
}

// Packs each word's four bytes, which are below 16, into its low 16 bits.
Words to_nibbles(Words bytes) {
  const Words pairs = bytes | bytes >> 4;
  return (pairs & 0xff) | (pairs >> 8 & 0xff00);
}

template <typename T>
T& element(std::byte* tile, int offset, int index) {
  return reinterpret_cast<T*>(tile + offset)[index];
}

// Writes a Q4_0 slab to a Codec::kInt4 tile (see kernels/matrix.h), as the index-th slab of the output `column`.
void pack_int4(const GgmlSlab& slab, int index, int column, std::byte* tile) {
  for (int half = 0; half < 2; ++half) {
    // Each word of `fours` holds the codes of four inputs, in its nibbles 0, 4, 1 and 5 in that order.
    const auto bytes = std::bit_cast<Words>(slab.codes[half]);
    const Words fours = ((bytes | bytes >> 12) & 0xff) | ((bytes << 8 & 0xf0000) | (bytes >> 4 & 0xf00000));
    for (int word = 0; word < 2; ++word) {
      element<uint32_t>(tile, 0, (4 * index + 2 * half + word) * kStripOutputs + column) =
          fours[2 * word] | fours[2 * word + 1] << 8;
    }
  }
  element<Fp16>(tile, kTileCodeBytes, index * kStripOutputs + column) = slab.scale;
}

// Converts a slab's codes from the format `narrow` to the codes that mean the same levels in `wide`.
void widen(GgmlSlab& slab, const GgmlFormat& narrow, const GgmlFormat& wide) {
  for (Codes16& codes : slab.codes) {
    if (narrow.has_table) {
      for (int i = 0; i < 16; ++i) codes[i] = narrow.level(codes[i]) + wide.zero();
    } else {
      codes += static_cast<uint8_t>(wide.zero() - narrow.zero());
    }
  }
}

void pack_codes(const GgmlSlab& slab, const GgmlFormat& format, int index, int column, std::byte* tile) {
  const auto store = [&](int plane, Words words) {
    for (int quarter = 0; quarter < 4; ++quarter)
      element<uint32_t>(tile, plane * GgmlFormat::kPlaneBytes, GgmlFormat::index_of(column, quarter)) |= words[quarter];
  };
  const Words first = by_quarter(slab.codes[0]);
  const Words second = by_quarter(slab.codes[1]);
  if (format.bits == 8) {
    store(2 * index, first);
    store(2 * index + 1, second);
  } else if (format.has_table) {
    store(index, to_nibbles(first) | to_nibbles(second) << 16);
  } else {
    constexpr uint32_t kLow = 0x0f0f0f0f;
    store(index, (first & kLow) | (second & kLow) << 4);
    if (const int width = format.bits - 4; width > 0)
      store(format.planes() - 1, ((first >> 4 & kLow) | (second >> 4 & kLow) << width) << (2 * index * width));
  }
}

void pack_scales(const GgmlSlab& slab, const GgmlFormat& format, int index, int column, std::byte* tile) {
  const int place = format.two_levels ? column : GgmlFormat::index_of(column, index, format.groups());
  element<Fp16>(tile, format.scales_offset(), place) = slab.scale;
  if (format.has_minimums) element<Fp16>(tile, format.minimums_offset(), place) = slab.minimum;
  if (!format.two_levels) return;
  const int groups = GgmlSlab::kInputs / format.group_size();
  const int top_bits = format.has_minimums ? slab.minimum_factor >> 4 << 6 : 0;
  for (int group = 0; group < groups; ++group) {
    element<uint8_t>(tile, format.factors_offset(), GgmlFormat::index_of(column, index * groups + group)) =
        slab.factors[group] | top_bits;
  }
  if (!format.has_minimums) return;
  element<uint16_t>(tile, format.minimum_factors_offset(), GgmlFormat::index_of(column, index) / 4) |=
      (slab.minimum_factor & 15) << GgmlFormat::minimum_factor_shift(column);
}

}  // namespace

Arrangement arrange_ggml(const TensorView& tensor, Range inputs, Q40As q4_0) {
  const GgmlFormat& format = tensor.ggml->format;
  Arrangement arrangement{format == kQ40 && q4_0 == Q40As::kInt4 ? MatrixFormat{Codec::kInt4, GgmlSlab::kInputs}
                                                                 : MatrixFormat{.codec = Codec::kGgml, .ggml = format},
                          true};
  // A unit is a run of `unit` inputs in the file that share one fp16 scale in a tile. Tiles can hold only whole units.
  const int unit = format.two_levels ? format.tile_inputs() : GgmlSlab::kInputs;
  const auto in_file = [&](int input) { return static_cast<int>(tensor.column_order(inputs.first + input)); };
  std::vector<int32_t> units;
  bool is_aligned = true;
  for (int input = 0; input < inputs.count; ++input) {
    if (input % unit == 0) units.push_back(in_file(input) / unit);
    is_aligned &= in_file(input) == units.back() * unit + input % unit;
  }
  // If `inputs` or the file's column order cuts through a unit, the tiles hold every unit that has a wanted input.
  // `order` then permutes the activations to match, and multiplies the unwanted inputs by zero (kNoInput).
  if (!is_aligned) {
    units.clear();
    for (int input = 0; input < inputs.count; ++input) units.push_back(in_file(input) / unit);
    std::ranges::sort(units);
    units.erase(std::ranges::unique(units).begin(), units.end());
    arrangement.order.resize(units.size() * unit, kNoInput);
    for (int input = 0; input < inputs.count; ++input) {
      const auto taken = std::ranges::lower_bound(units, in_file(input) / unit) - units.begin();
      arrangement.order[taken * unit + in_file(input) % unit] = input;
    }
  }
  for (const int32_t taken : units) {
    for (int input = taken * unit; input < (taken + 1) * unit; input += GgmlSlab::kInputs)
      arrangement.slabs.push_back(input / GgmlSlab::kInputs);
  }
  return arrangement;
}

void pack_ggml_row(const TensorView& tensor, int row, std::span<const int32_t> slabs, const MatrixFormat& format,
                   int column, std::byte* tile) {
  const std::byte* blocks = tensor.address(tensor.row_order(row), 0);
  const GgmlFormat ggml = format.ggml;  // a copy, which the stores to `tile` cannot alias
  const bool widens = tensor.ggml->format != ggml;
  for (int index = 0; index < std::ssize(slabs); ++index) {
    GgmlSlab slab = tensor.ggml->slab(blocks, slabs[index]);
    if (format.codec == Codec::kInt4) {
      pack_int4(slab, index, column, tile);
    } else {
      if (widens) widen(slab, tensor.ggml->format, ggml);
      pack_codes(slab, ggml, index, column, tile);
      pack_scales(slab, ggml, index, column, tile);
    }
  }
}

}  // namespace ampflash
