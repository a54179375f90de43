#include "weights/loader.h"

#include <algorithm>

#include "core/start_progress.h"
#include "weights/rounding.h"

namespace ampflash {
namespace {

constexpr int64_t kHalfBytes = 32 << 20;
// An upload's items are prepared in this many runs for each thread, so that a slow thread's later runs go to others.
constexpr int64_t kRunsPerThread = 4;

}  // namespace

Matrix Loader::matrix(const MatrixRecipe& recipe) {
  Matrix matrix = recipe.shape();
  auto* tiles = arena_.take<std::byte>(matrix.bytes());
  matrix.tiles = tiles;
  if (matrix.ordered_inputs > 0) matrix.order = array(recipe.order());
  if (arena_.only_counts()) return matrix;

  recipe.prefetch();
  for (const MatrixRecipe& section : recipe.sections()) {
    const Matrix& shape = section.shape();
    stream(tiles, int64_t{shape.strips()} * shape.steps(), shape.format.tile_bytes(),
           [&](int index, std::byte* tile) { section.pack_tile(index / shape.steps(), index % shape.steps(), tile); });
    tiles += shape.bytes();
  }
  return matrix;
}

Matrix Loader::stack(const std::vector<std::vector<MatrixPart>>& experts, Join join, Range inputs, Codec float_codec) {
  if (experts.size() == 1) return matrix({experts[0], join, inputs, float_codec});
  const std::vector<MatrixRecipe> recipes = MatrixRecipe::alike(experts, join, inputs, float_codec);
  Matrix first = recipes[0].shape();
  std::vector<int32_t> orders;
  for (const MatrixRecipe& recipe : recipes) orders.insert(orders.end(), recipe.order().begin(), recipe.order().end());
  auto* tiles = arena_.take<std::byte>(recipes.size() * first.bytes());
  first.tiles = tiles;
  if (!orders.empty()) first.order = array(orders);
  if (arena_.only_counts()) return first;

  for (const MatrixRecipe& recipe : recipes) recipe.prefetch();
  const int steps = first.steps();
  const int each = first.strips() * steps;
  stream(tiles, std::ssize(recipes) * each, first.format.tile_bytes(), [&](int index, std::byte* tile) {
    recipes[index / each].pack_tile(index % each / steps, index % steps, tile);
  });
  return first;
}

const Bf16* Loader::bf16_rows(std::span<const StoredLinear> modules) {
  std::vector<uint32_t> pairs;
  for (const StoredLinear& module : modules) {
    const int words = module.inputs() / 2;
    const size_t first = pairs.size();
    pairs.resize(first + size_t{1} * module.outputs() * words);
    if (!arena_.only_counts()) module.copy_bf16({0, module.outputs(), 0, words}, &pairs[first], 1, words);
  }
  return reinterpret_cast<const Bf16*>(array(pairs));
}

Remainders Loader::remainders(const StoredLinear& table, Range tokens) {
  Remainders remainders{.inputs = table.inputs()};
  auto* rows = arena_.take<std::byte>(tokens.count * remainders.row_bytes());
  remainders.rows = rows;
  if (arena_.only_counts()) return remainders;

  stream(rows, tokens.count, remainders.row_bytes(), [&](int index, std::byte* row) {
    std::vector<uint32_t> pairs(size_t{Remainders::kGroupSize / 2} * remainders.groups());
    const int token = tokens.first + index;
    if (token < table.outputs()) table.copy_bf16({token, 1, 0, table.inputs() / 2}, pairs.data(), 1, 0);
    round_remainders(pairs, remainders, row);
  });
  return remainders;
}

void Loader::stream(std::byte* destination, int64_t count, int64_t item_bytes,
                    const std::function<void(int, std::byte*)>& fill) {
  if (!staging_) staging_ = backend_.allocate_staging(2 * kHalfBytes);
  for (int64_t first = 0; first < count; first += kHalfBytes / item_bytes) {
    const int64_t batch = std::min(kHalfBytes / item_bytes, count - first);
    std::byte* half = staging_.get() + next_half_ * kHalfBytes;
    next_half_ = 1 - next_half_;
    // Consecutive items come from the same cache lines and pages of the file, so a thread takes a run of them at once.
    const int64_t runs = std::min(batch, kRunsPerThread * threads_.size());
    threads_.for_each(runs, [&](int64_t run) {
      for (int64_t index = run * batch / runs; index < (run + 1) * batch / runs; ++index)
        fill(static_cast<int>(first + index), half + index * item_bytes);
    });
    backend_.wait(Mark::kNow);
    backend_.copy(destination + first * item_bytes, half, batch * item_bytes);
    backend_.mark(Mark::kNow);
    start_progress.loaded_bytes += batch * item_bytes;
  }
}

const float* Loader::gains(const Checkpoint& checkpoint, const std::string& name, int size, float offset) {
  const TensorView stored = checkpoint.tensor(name, {size}, Content::kGains);
  std::vector<float> values(size);
  for (int i = 0; i < size; ++i) values[i] = stored.number(0, i) + offset;
  return array(values);
}

}  // namespace ampflash
