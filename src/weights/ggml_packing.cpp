#include "weights/ggml_packing.h"

#include <emmintrin.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "weights/ggml_readers.h"

namespace ampflash {
namespace {

using Words = uint32_t __attribute__((vector_size(16)));

// Sorts the codes of 16 inputs into four words, each of which one GPU thread reads (a "quarter" in
// kernels/ggml_tile.h). The bytes of word q are the codes of inputs 2q, 2q + 8, 2q + 1 and 2q + 9.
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

// Writes a slab of 32 Q4_0 weights to a Codec::kInt4 tile (see kernels/matrix.h). They become the weights of the tile's
// output `column` for its inputs 32 * index to 32 * index + 31.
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

// Converts a slab's codes from the format `narrow` to the codes that mean the same weights in the format `wide`.
GgmlSlab widened(GgmlSlab slab, const GgmlFormat& narrow, const GgmlFormat& wide) {
  for (Codes16& codes : slab.codes) {
    if (narrow.has_table) {
      for (int i = 0; i < 16; ++i) codes[i] = narrow.level(codes[i]) + wide.zero();
    } else {
      codes += static_cast<uint8_t>(wide.zero() - narrow.zero());
    }
  }
  return slab;
}

// Returns the first or second (`term` is 0 or 1) of two Q6_K slabs whose weights add up to exactly those of `slab`.
// `own` is the format of `slab`, and must have two levels of scales.
GgmlSlab q6_k_term(GgmlSlab slab, const GgmlFormat& own, int term) {
  if (own.has_minimums && term == 1) {
    const Codes16 ones = Codes16{} + static_cast<uint8_t>(kQ6K.zero() + 1);
    const auto factor = static_cast<int8_t>(slab.minimum_factor);
    return {.codes = {ones, ones}, .scale = slab.minimum, .factors = {factor, factor}};
  }
  // IQ4_XS's codes index a table of 8-bit integers ("levels"), but Q6_K has only six bits. So the first term gets each
  // level's top six bits, with `factors` (the scales) multiplied by 4, and the second term gets the low two bits.
  const int low_bits = own.has_table ? 2 : 0;
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < 16; ++i) {
      const int level = own.level(slab.codes[half][i]);
      slab.codes[half][i] = kQ6K.zero() + (term == 0 ? level >> low_bits : level & ((1 << low_bits) - 1));
    }
    if (term == 0) slab.factors[half] = static_cast<int8_t>(slab.factors[half] << low_bits);
  }
  return slab;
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

// The weights that one tensor contributes to one tile: see pack_ggml_rows().
struct TileRows {
  const TensorView& tensor;
  Range rows;
  std::span<const int32_t> slabs;
  int first_column;
  int column_step;
};

// Calls pack(blocks, index, column) for each slab of each row. `blocks` is the row in the file, `index` the slab's
// place in `part.slabs`, and `column` the row's output in the tile.
template <typename Pack>
void for_each_slab(const TileRows part, const Pack& pack) {
  for (int row = 0; row < part.rows.count; ++row) {
    const std::byte* blocks = part.tensor.address(part.tensor.row_order(part.rows.first + row), 0);
    // The CPU's own prefetcher cannot follow a tile's 128 rows at once, so fetch what the next tiles will read.
    const uint8_t* first = part.tensor.ggml->block_of(blocks, part.slabs[0]);
    for (const int bytes_ahead : {256, 320}) __builtin_prefetch(first + bytes_ahead);
    constexpr int kMostSlabs = 4;
#pragma GCC unroll kMostSlabs
    for (int index = 0; index < kMostSlabs; ++index) {
      if (index < std::ssize(part.slabs)) pack(blocks, index, part.first_column + row * part.column_step);
    }
  }
}

// Repacks rows of the type kTypes[kIndex] into tiles of that type's own format. Nearly all of a model's weights take
// this path, and with the type known at compile time it runs twice as fast.
template <size_t kIndex>
[[gnu::flatten]] void pack_in_own_format(const TileRows& part, std::byte* __restrict tile) {
  static constexpr GgmlType kType = ggml_readers::kTypes[kIndex];
  for_each_slab(part, [&](const std::byte* blocks, int index, int column) {
    const size_t wanted = part.slabs[index];
    const GgmlSlab slab = kType.read(kType.block_of(blocks, wanted), static_cast<int>(wanted % 8));
    pack_codes(slab, kType.format, index, column, tile);
    pack_scales(slab, kType.format, index, column, tile);
  });
}

constexpr auto kOwnFormatPackers = []<size_t... kIndices>(std::index_sequence<kIndices...>) {
  return std::array{&pack_in_own_format<kIndices>...};
}(std::make_index_sequence<ggml_readers::kTypes.size()>{});

// Lists the file's slabs (runs of 32 inputs) that tiles in `format` must hold to cover the input channels `inputs`.
Arrangement arrange_slabs(const GgmlFormat& format, const AxisOrder& column_order, Range inputs) {
  Arrangement arrangement{{.codec = Codec::kGgml, .ggml = format}, true};
  // A unit is a run of `unit` inputs in the file that share one fp16 scale in a tile. Tiles can hold only whole units.
  const int unit = format.two_levels ? format.tile_inputs() : GgmlSlab::kInputs;
  const auto in_file = [&](int input) { return static_cast<int>(column_order(inputs.first + input)); };
  std::vector<int32_t> units;
  bool is_aligned = true;
  for (int input = 0; input < inputs.count; ++input) {
    if (input % unit == 0) units.push_back(in_file(input) / unit);
    is_aligned &= in_file(input) == units.back() * unit + input % unit;
  }
  // If `inputs` covers only part of a unit, or reorders it, the tiles still hold the whole unit, in the file's order.
  // order[i] is then the index within `inputs` of the tiles' input i, or kNoInput (read as zero) if it is not wanted.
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

}  // namespace

Arrangement arrange_ggml(const TensorView& tensor, Range inputs, Q40As q4_0) {
  Arrangement arrangement = arrange_slabs(tensor.ggml->format, tensor.column_order, inputs);
  if (tensor.ggml->format == kQ40 && q4_0 == Q40As::kInt4) arrangement.format = {Codec::kInt4, GgmlSlab::kInputs};
  return arrangement;
}

Arrangement arrange_as_two_terms(const TensorView& tensor, Range inputs) {
  Arrangement arrangement = arrange_slabs(kQ6K, tensor.column_order, inputs);
  std::vector<int32_t>& order = arrangement.order;
  const size_t length = arrangement.slabs.size() * GgmlSlab::kInputs;
  if (order.empty()) {
    order.resize(length, kNoInput);
    std::iota(order.begin(), order.begin() + inputs.count, 0);
  }
  order.resize(2 * length);
  std::copy_n(order.data(), length, order.data() + length);
  arrangement.has_two_terms = true;
  return arrangement;
}

void pack_ggml_rows(const TensorView& tensor, const Arrangement& arrangement, int step, Range rows, int first_column,
                    int column_step, std::byte* tile) {
  const GgmlType& type = *tensor.ggml;
  const GgmlFormat& format = arrangement.format.ggml;
  const size_t most = arrangement.format.tile_inputs() / GgmlSlab::kInputs;
  const auto term = static_cast<int>(step * most / arrangement.slabs.size());
  const std::span left = std::span(arrangement.slabs).subspan(step * most % arrangement.slabs.size());
  const TileRows part{tensor, rows, left.first(std::min(most, left.size())), first_column, column_step};
  const auto read = [&](const std::byte* blocks, int index) { return type.slab(blocks, part.slabs[index]); };
  if (arrangement.format.codec == Codec::kInt4) {
    for_each_slab(part, [&](const std::byte* blocks, int index, int column) {
      pack_int4(read(blocks, index), index, column, tile);
    });
  } else if (type.format == format && !arrangement.has_two_terms) {
    kOwnFormatPackers.at (&type - ggml_readers::kTypes.data())(part, tile);
  } else {
    for_each_slab(part, [&](const std::byte* blocks, int index, int column) {
      const GgmlSlab slab = arrangement.has_two_terms ? q6_k_term(read(blocks, index), type.format, term)
                                                      : widened(read(blocks, index), type.format, format);
      pack_codes(slab, format, index, column, tile);
      pack_scales(slab, format, index, column, tile);
    });
  }
}

}  // namespace ampflash
