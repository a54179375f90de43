#include "weights/matrix_recipe.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "core/errors.h"
#include "weights/rounding.h"

namespace ampflash {
namespace {

constexpr int kLargestGroup = 128;
constexpr int kSmallestGroup = 32;

// From the order 0, 1, ... 7 to that of code_shift: swap the middle nibbles of each half, then the middle bytes.
constexpr uint32_t spread_pairs(uint32_t word) {
  word = (word & 0xf00ff00fU) | (word & 0x00f000f0U) << 4 | (word & 0x0f000f00U) >> 4;
  return (word & 0xff0000ffU) | (word & 0x0000ff00U) << 8 | (word & 0x00ff0000U) >> 8;
}
static_assert(spread_pairs(0x76543210U) == 0x75316420U);

}  // namespace

MatrixRecipe::MatrixRecipe(std::vector<MatrixPart> parts, Join join, Range inputs, Codec float_codec)
    : parts_(std::move(parts)), join_(join), inputs_(inputs), shape_{.inputs = inputs.count} {
  for (const MatrixPart& part : parts_) {
    if (part.outputs.count % 8 != 0 || inputs.count % 8 != 0) {
      throw Error(concat(part.stored.checkpoint().source(), ": a rank's share of ", part.stored.module(), " is ",
                         part.outputs.count, " x ", inputs.count,
                         ", but both must be multiples of 8; try a smaller --tensor-parallel-size"));
    }
    shape_.outputs += part.outputs.count;
  }
  shape_.format = common_format(float_codec);
}

MatrixFormat MatrixRecipe::common_format(Codec float_codec) const {
  const StoredLinear& first = parts_.front().stored;
  // A stored group may be cut into smaller ones that repeat its scale, so that a shard starts on a boundary.
  MatrixFormat format{Codec::kInt4, std::gcd(kLargestGroup, inputs_.first), false, true};
  for (const auto& [stored, outputs] : parts_) {
    if (stored.is_int4() != first.is_int4()) {
      throw Error(concat(stored.checkpoint().source(), ": only one of ", first.module(), " and ", stored.module(),
                         " is quantized, which is not supported; use a checkpoint that treats them alike"));
    }
    if (!stored.is_int4()) continue;
    format.group_size = std::gcd(format.group_size, stored.group_size());
    format.has_zeros |= stored.has_zeros();
    format.bf16_scales &= stored.scale_type() == DType::kBf16;
    if (format.group_size < kSmallestGroup) {
      throw Error(concat(stored.checkpoint().source(), ": ", stored.module(), " has groups of ", stored.group_size(),
                         " and ", inputs_.count, " inputs a rank, but both must be multiples of ", kSmallestGroup,
                         "; use another checkpoint or --tensor-parallel-size"));
    }
  }
  return first.is_int4() ? format : rounded_format(float_codec);
}

void MatrixRecipe::prefetch() const {
  for (const MatrixPart& part : parts_) part.stored.prefetch();
}

std::vector<MatrixRecipe::Run> MatrixRecipe::runs_of(int strip) const {
  const int step = join_ == Join::kInterleaved ? static_cast<int>(parts_.size()) : 1;
  std::vector<Run> runs;
  int origin = -strip * kStripOutputs;  // the column of the part's first output
  for (const auto& [stored, outputs] : parts_) {
    const int begin = std::max(0, ceil_div(-origin, step));
    const int end = std::min({outputs.count, stored.outputs() - outputs.first, ceil_div(kStripOutputs - origin, step)});
    if (begin < end) runs.push_back({&stored, {outputs.first + begin, end - begin}, origin + begin * step, step});
    origin += join_ == Join::kInterleaved ? 1 : outputs.count;
  }
  return runs;
}

void MatrixRecipe::pack_tile(int strip, int step, std::byte* tile) const {
  const MatrixFormat& format = shape_.format;
  std::fill_n(tile, format.tile_bytes(), std::byte{0});
  if (format.codec != Codec::kBf16 && !parts_.front().stored.is_int4()) {
    for (const Run& run : runs_of(strip)) round_run(run, step, tile);
    return;
  }
  const std::span codes(reinterpret_cast<uint32_t*>(tile), kTileCodeBytes / sizeof(uint32_t));
  const int first_word = inputs_.first / format.word_inputs() + step * kTileWordRows;
  const int words = std::min(kTileWordRows, inputs_.count / format.word_inputs() - step * kTileWordRows);
  for (const Run& run : runs_of(strip)) {
    run.stored->copy_words({run.outputs.first, run.outputs.count, first_word, words}, &codes[run.first_column],
                           kStripOutputs, run.column_step);
    pack_groups(run, step, tile);
  }
  if (format.codec == Codec::kInt4) std::ranges::transform(codes, codes.begin(), spread_pairs);
}

void MatrixRecipe::round_run(const Run& run, int step, std::byte* tile) const {
  const MatrixFormat& format = shape_.format;
  const int first_input = step * format.tile_inputs();
  const int pairs = std::min(format.tile_inputs(), inputs_.count - first_input) / 2;
  for (int i = 0; i < run.outputs.count; ++i) {
    std::array<uint32_t, kLargestGroup / 2> weights{};
    run.stored->copy_words({run.outputs.first + i, 1, (inputs_.first + first_input) / 2, pairs}, weights.data(), 1, 0);
    const RoundedGroup rounded = round_group(weights, format.codec);
    const int column = run.first_column + i * run.column_step;
    for (int row = 0; row < kTileWordRows; ++row) {
      reinterpret_cast<uint32_t*>(tile)[row * kStripOutputs + column] = rounded.words[row];
    }
    reinterpret_cast<Bf16*>(tile + kTileCodeBytes)[column] = rounded.scale;
  }
}

void MatrixRecipe::pack_groups(const Run& run, int step, std::byte* tile) const {
  const MatrixFormat& format = shape_.format;
  auto* scales = reinterpret_cast<uint16_t*>(tile + kTileCodeBytes);
  for (int group = 0; group < format.groups(); ++group) {
    const int input = step * format.tile_inputs() + group * format.group_size;
    for (int i = 0; i < run.outputs.count && input < inputs_.count; ++i) {
      const int index = group * kStripOutputs + run.first_column + i * run.column_step;
      const float scale = run.stored->scale(run.outputs.first + i, inputs_.first + input);
      scales[index] = format.bf16_scales ? to_bf16(scale).bits : to_fp16(scale).bits;
      if (!format.has_zeros) continue;
      const uint32_t zero = run.stored->zero(run.outputs.first + i, inputs_.first + input);
      tile[format.zeros_offset() + index / 2] |= static_cast<std::byte>(zero << (index % 2 * 4));
    }
  }
}

}  // namespace ampflash
