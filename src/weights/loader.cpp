#include "weights/loader.h"

#include <algorithm>

namespace ampflash {
namespace {

constexpr int64_t kHalfBytes = 32 << 20;

}  // namespace

Matrix Loader::matrix(const MatrixRecipe& recipe) {
  Matrix matrix = recipe.shape();
  auto* tiles = arena_.take<std::byte>(matrix.bytes());
  matrix.tiles = tiles;
  if (matrix.ordered_inputs > 0) matrix.order = array(recipe.order());
  if (arena_.only_counts()) return matrix;

  if (!staging_) staging_ = backend_.allocate_staging(2 * kHalfBytes);
  recipe.prefetch();
  const int64_t tile_bytes = matrix.format.tile_bytes();
  const int64_t tile_count = int64_t{matrix.strips()} * matrix.steps();
  for (int64_t first = 0; first < tile_count; first += kHalfBytes / tile_bytes) {
    const int64_t count = std::min(kHalfBytes / tile_bytes, tile_count - first);
    std::byte* half = staging_.get() + next_half_ * kHalfBytes;
    next_half_ = 1 - next_half_;
    threads_.for_each(count, [&](int64_t index) {
      const auto tile = static_cast<int>(first + index);
      recipe.pack_tile(tile / matrix.steps(), tile % matrix.steps(), half + index * tile_bytes);
    });
    backend_.wait(Mark::kNow);
    backend_.copy(tiles + first * tile_bytes, half, count * tile_bytes);
    backend_.mark(Mark::kNow);
  }
  return matrix;
}

const float* Loader::gains(const Checkpoint& checkpoint, const std::string& name, int size) {
  const TensorView stored = checkpoint.tensor(name, {size}, Content::kGains);
  std::vector<float> values(size);
  for (int i = 0; i < size; ++i) values[i] = stored.number(0, i);
  return array(values);
}

}  // namespace ampflash
