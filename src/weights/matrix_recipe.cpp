#include "weights/matrix_recipe.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "core/errors.h"
#include "weights/ggml_packing.h"
#include "weights/ggml_types.h"
#include "weights/rounding.h"

namespace ampflash {
namespace {

constexpr int kLargestGroup = 128;

// These two reorder the 8-bit or 4-bit weights in a word for the matmul kernels: those of even input channels go to the
// low 16 bits, and those of odd ones to the high 16.
constexpr uint32_t spread_bytes(uint32_t word) {
  return (word & 0xff0000ffU) | (word & 0x0000ff00U) << 8 | (word & 0x00ff0000U) >> 8;
}
constexpr uint32_t spread_nibbles(uint32_t word) {
  return spread_bytes((word & 0xf00ff00fU) | (word & 0x00f000f0U) << 4 | (word & 0x0f000f00U) >> 4);
}
static_assert(spread_nibbles(0x76543210U) == 0x75316420U);

// XOR with this converts four unsigned int8 weights or zero points to the signed form that the kernels expect.
constexpr uint32_t kByteSigns = 0x80808080U;

void to_tile_order(std::span<uint32_t> words, Codec codec) {
  const auto convert = [&](auto function) { std::ranges::transform(words, words.begin(), function); };
  switch (codec) {
    case Codec::kInt4:
      convert([](uint32_t word) { return spread_nibbles(word); });
      break;
    case Codec::kInt8:
      convert([](uint32_t word) { return spread_bytes(word) ^ kByteSigns; });
      break;
    case Codec::kFp8:
      convert([](uint32_t word) { return spread_bytes(word); });
      break;
    case Codec::kBf16:
    case Codec::kGgml:
      break;
  }
}

void store_zero(std::byte* zeros, int index, uint32_t zero, Codec codec) {
  switch (codec) {
    case Codec::kInt4:
      zeros[index / 2] |= static_cast<std::byte>(zero << (index % 2 * 4));
      break;
    case Codec::kInt8:
      zeros[index] = static_cast<std::byte>(zero ^ kByteSigns);
      break;
    case Codec::kFp8:
    case Codec::kBf16:
    case Codec::kGgml:
      break;
  }
}

int outputs_of(std::span<const MatrixPart> parts) {
  return std::transform_reduce(parts.begin(), parts.end(), 0, std::plus{},
                               [](const MatrixPart& part) { return part.outputs.count; });
}

// Divides `parts` into sections, each of which gets one tile format. Consecutive parts share a section if they are
// loaded in the same ggml type, or if neither is loaded in a ggml type.
std::vector<std::vector<MatrixPart>> sections_of(std::span<const MatrixPart> parts, Codec widest) {
  std::vector<std::vector<MatrixPart>> sections;
  const StoredLinear* last_type = nullptr;
  for (size_t first = 0, end = 0; first < parts.size(); first = end) {
    const StoredLinear* type = keeps_ggml_type(parts[first].stored, widest) ? &parts[first].stored : nullptr;
    // A section must have a multiple of 8 outputs, so advance `end` until parts [first, end) have such a total. If
    // these parts differ in type, they count as having no ggml type.
    for (int outputs = 0; end == first || outputs % 8 != 0; ++end) {
      outputs += parts[end].outputs.count;
      if (type != nullptr && !have_one_ggml_type(*type, parts[end].stored)) type = nullptr;
    }
    const bool continues =
        type != nullptr && last_type != nullptr ? have_one_ggml_type(*type, *last_type) : type == last_type;
    if (sections.empty() || !continues) sections.emplace_back();
    std::ranges::copy(parts.subspan(first, end - first), std::back_inserter(sections.back()));
    last_type = type;
  }
  return sections;
}

}  // namespace

MatrixRecipe::MatrixRecipe(std::vector<MatrixPart> parts, Join join, Range inputs, Codec float_codec)
    : parts_(std::move(parts)),
      join_(join),
      inputs_(inputs),
      shape_{.outputs = outputs_of(parts_), .inputs = inputs.count} {
  if (shape_.outputs % 8 != 0 || inputs.count % 8 != 0) {
    throw Error(concat(parts_[0].stored.checkpoint().source(), ": a rank's share of ", parts_[0].stored.module(),
                       " is ", shape_.outputs, " x ", inputs.count,
                       ", but both must be multiples of 8; try a smaller --tensor-parallel-size"));
  }
  if (std::vector sections = sections_of(parts_, float_codec); sections.size() > 1) {
    divide(std::move(sections), float_codec);
  } else {
    adopt(arrange(modules(), inputs, float_codec));
  }
}

MatrixRecipe::MatrixRecipe(std::vector<MatrixPart> parts, Range inputs, Codec float_codec, Q40As q4_0)
    : parts_(std::move(parts)),
      join_(Join::kStacked),
      inputs_(inputs),
      shape_{.outputs = outputs_of(parts_), .inputs = inputs.count} {
  adopt(arrange(modules(), inputs, float_codec, q4_0));
}

std::vector<MatrixRecipe> MatrixRecipe::alike(const std::vector<std::vector<MatrixPart>>& experts, Join join,
                                              Range inputs, Codec float_codec) {
  std::vector<MatrixRecipe> recipes;
  recipes.reserve(experts.size());
  std::vector<std::vector<const StoredLinear*>> modules;
  for (const std::vector<MatrixPart>& parts : experts) {
    // The public constructor may divide a matrix into sections with different tile formats. The experts' kernels need
    // one format for a whole matrix, so use the private one.
    recipes.push_back({parts, inputs, float_codec, Q40As::kInt4});
    recipes.back().join_ = join;
    modules.push_back(recipes.back().modules());
  }
  const std::vector<std::span<const StoredLinear* const>> matrices(modules.begin(), modules.end());
  std::vector<Arrangement> arrangements = arrange_alike(matrices, inputs, float_codec);
  for (size_t index = 0; index < recipes.size(); ++index) recipes[index].adopt(std::move(arrangements[index]));
  return recipes;
}

std::vector<const StoredLinear*> MatrixRecipe::modules() const {
  std::vector<const StoredLinear*> modules;
  modules.reserve(parts_.size());
  for (const MatrixPart& part : parts_) modules.push_back(&part.stored);
  return modules;
}

void MatrixRecipe::adopt(Arrangement arrangement) {
  arrangement_ = std::move(arrangement);
  shape_.format = arrangement_.format;
  shape_.ordered_inputs = static_cast<int>(order().size());
}

void MatrixRecipe::divide(std::vector<std::vector<MatrixPart>> sections, Codec float_codec) {
  shape_.parts_are_gate_and_up = join_ == Join::kInterleaved;
  for (std::vector<MatrixPart>& section : sections) {
    // Each section has its own tile format and matmul. If the sections are an MLP's gate and up, the second matmul
    // reads the first one's result and writes activation(gate) * up. Only Codec::kGgml has kernels for that, so Q4_0
    // weights must then not be converted to Codec::kInt4.
    sections_.push_back(
        {std::move(section), inputs_, float_codec, shape_.parts_are_gate_and_up ? Q40As::kGgml : Q40As::kInt4});
    const Matrix& shape = sections_.back().shape();
    if (shape_.part_count == Matrix::kMostParts || shape.ordered_inputs > 0) {
      throw Error(concat(parts_[0].stored.checkpoint().source(), ": ", parts_[0].stored.module(),
                         " cannot be fused with its neighbours, whose types or orders of columns differ too much"));
    }
    shape_.parts[shape_.part_count++] = {shape.outputs, shape.format};
  }
}

MatrixRecipe MatrixRecipe::coarse_half(const StoredLinear& table, Range tokens) {
  MatrixRecipe recipe({{table, tokens}}, Join::kStacked, {0, table.inputs()}, Codec::kInt4);
  recipe.is_coarse_half_ = true;
  return recipe;
}

void MatrixRecipe::prefetch() const {
  for (size_t index = 0; index < parts_.size(); ++index) {
    if (index == 0 || parts_[index].stored.module() != parts_[index - 1].stored.module())
      parts_[index].stored.prefetch();
  }
}

std::vector<MatrixRecipe::Run> MatrixRecipe::runs_of(int strip) const {
  const int step = join_ == Join::kInterleaved ? static_cast<int>(parts_.size()) : 1;
  std::vector<Run> runs;
  // The position in the fused matrix of the current part's first output channel, relative to this strip's first
  // channel. It is negative if the part begins in an earlier strip.
  int origin = -strip * kStripOutputs;
  for (const auto& [stored, outputs] : parts_) {
    const int begin = std::max(0, ceil_div(-origin, step));
    const int end = std::min({outputs.count, stored.outputs() - outputs.first, ceil_div(kStripOutputs - origin, step)});
    if (begin < end) runs.push_back({&stored, {outputs.first + begin, end - begin}, origin + begin * step, step});
    origin += join_ == Join::kInterleaved ? 1 : outputs.count;
  }
  return runs;
}

int MatrixRecipe::input_at(int position) const {
  if (order().empty()) return position < inputs_.count ? inputs_.first + position : kNoInput;
  return position < std::ssize(order()) && order()[position] != kNoInput ? inputs_.first + order()[position] : kNoInput;
}

WordBlock MatrixRecipe::words_of(const Run& run, int step) const {
  const int word_inputs = shape_.format.word_inputs();
  return {run.outputs.first, run.outputs.count, inputs_.first / word_inputs + step * kTileWordRows,
          std::min(kTileWordRows, inputs_.count / word_inputs - step * kTileWordRows)};
}

void MatrixRecipe::pack_tile(int strip, int step, std::byte* tile) const {
  const Codec codec = shape_.format.codec;
  std::fill_n(tile, shape_.format.tile_bytes(), std::byte{0});
  if (!arrangement_.slabs.empty()) {
    for (const Run& run : runs_of(strip))
      pack_ggml_rows(*run.stored->ggml(), arrangement_, step, run.outputs, run.first_column, run.column_step, tile);
    return;
  }
  const std::span codes(reinterpret_cast<uint32_t*>(tile), kTileCodeBytes / sizeof(uint32_t));
  for (const Run& run : runs_of(strip)) {
    uint32_t* words = &codes[run.first_column];
    if (codec == Codec::kBf16) {
      run.stored->copy_bf16(words_of(run, step), words, kStripOutputs, run.column_step);
    } else if (!arrangement_.keeps_codes) {
      round_run(run, step, tile);
    } else if (run.stored->codec() == codec && order().empty()) {
      run.stored->quantized()->copy_words(words_of(run, step), words, kStripOutputs, run.column_step);
    } else {
      gather_codes(run, step, words);
    }
    if (arrangement_.keeps_codes) pack_groups(run, step, tile);
  }
  if (arrangement_.keeps_codes) to_tile_order(codes, codec);
}

void MatrixRecipe::gather_codes(const Run& run, int step, uint32_t* words) const {
  const MatrixFormat format = shape_.format;
  std::array<uint32_t, kStripOutputs> codes{};
  for (int position = 0; position < format.tile_inputs(); ++position) {
    const int input = input_at(step * format.tile_inputs() + position);
    if (input == kNoInput) continue;
    const int first_word = position / format.word_inputs() * kStripOutputs;
    const int shift = position % format.word_inputs() * format.bits();
    run.stored->quantized()->copy_codes(run.outputs, input, format.codec, codes.data());
    for (int i = 0; i < run.outputs.count; ++i) words[first_word + i * run.column_step] |= codes[i] << shift;
  }
}

void MatrixRecipe::round_run(const Run& run, int step, std::byte* tile) const {
  const MatrixFormat& format = shape_.format;
  const int first_input = step * format.tile_inputs();
  const int pairs = std::min(format.tile_inputs(), inputs_.count - first_input) / 2;
  for (int i = 0; i < run.outputs.count; ++i) {
    std::array<uint32_t, kLargestGroup / 2> weights{};
    run.stored->copy_bf16({run.outputs.first + i, 1, (inputs_.first + first_input) / 2, pairs}, weights.data(), 1, 0);
    const RoundedGroup rounded =
        is_coarse_half_ ? round_coarse_group(weights, step) : round_group(weights, format.codec);
    const int column = run.first_column + i * run.column_step;
    for (int row = 0; row < kTileWordRows; ++row) {
      reinterpret_cast<uint32_t*>(tile)[row * kStripOutputs + column] = rounded.words[row];
    }
    reinterpret_cast<Bf16*>(tile + kTileCodeBytes)[column] = rounded.scale;
  }
}

void MatrixRecipe::pack_groups(const Run& run, int step, std::byte* tile) const {
  const MatrixFormat& format = shape_.format;
  const QuantizedLinear& stored = *run.stored->quantized();
  const bool widens = stored.codec() != format.codec;
  const float factor = widens && format.codec == Codec::kFp8 ? kFp8Divisor : 1;
  auto* scales = reinterpret_cast<uint16_t*>(tile + kTileCodeBytes);
  for (int group = 0; group < format.groups(); ++group) {
    const int input = input_at(step * format.tile_inputs() + group * format.group_size);
    if (input == kNoInput) break;
    const int stored_group = stored.group_of(input);
    for (int i = 0; i < run.outputs.count; ++i) {
      const int index = group * kStripOutputs + run.first_column + i * run.column_step;
      const float scale = stored.scale(run.outputs.first + i, stored_group) * factor;
      scales[index] = format.bf16_scales ? to_bf16(scale).bits : to_fp16(scale).bits;
      if (!format.has_zeros || widens) continue;
      store_zero(tile + format.zeros_offset(), index, stored.zero(run.outputs.first + i, stored_group), format.codec);
    }
  }
}

}  // namespace ampflash
