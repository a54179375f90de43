#include "models/vision_tower.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"

namespace ampflash {
namespace {

void require_sizes(const VisionSpec& spec, bool supported) {
  if (supported) return;
  throw Error(concat(spec.checkpoint.source,
                     ": the vision tower's widths must be multiples of 8, with heads of at most ", kMaxPatchHeadDim,
                     "; pass --language-model-only to serve text"));
}

}  // namespace

VisionTower::VisionTower(const TowerSource& source, int patches_per_token, int hidden_size,
                         std::initializer_list<int> wide_widths)
    : backend_(source.backend),
      vision_(source.spec),
      on_host_(source.on_host),
      max_patches_(size_t{1} * vision_.max_tokens * patches_per_token),
      hidden_size_(hidden_size),
      wide_width_(std::max(wide_widths)) {
  const auto is_aligned = [](int width) { return width % 8 == 0; };
  require_sizes(vision_, hidden_size <= kMaxHiddenSize && is_aligned(hidden_size) &&
                             std::ranges::all_of(wide_widths, is_aligned));
}

void VisionTower::place_buffers(Arena& arena) {
  const size_t size = max_patches_ * hidden_size_;
  // The pixels are read before anything writes the residual stream, so the two share memory.
  const size_t pixel_bytes = size_t{1} * vision_.max_tokens * vision_.token_values();
  pixels_ = arena.take<uint8_t>(std::max(pixel_bytes, size * sizeof(float)));
  buffers_ = {.residual = reinterpret_cast<float*>(pixels_),
              .normed = arena.take<Bf16>(size),
              .branch = arena.take<Bf16>(size),
              .wide = arena.take<Bf16>(max_patches_ * wide_width_)};
  indices_ = arena.take<int32_t>(max_patches_);
  extent_ = arena.take<int32_t>(2);
  fetched_matrix_ = arena.take<std::byte>(largest_matrix_);
}

Matrix VisionTower::load_matrix(const TowerSource& source, const std::string& module, int outputs, int inputs) {
  const StoredLinear stored(source.checkpoint, module, outputs, inputs);
  const Matrix matrix = source.matrices.matrix({{{stored, {0, round_up(outputs, 8)}}}, Join::kStacked, {0, inputs}});
  largest_matrix_ = std::max(largest_matrix_, matrix.bytes());
  return matrix;
}

LayerNorm VisionTower::load_layer_norm(const TowerSource& source, const std::string& module, int size, float epsilon) {
  return {source.loader.gains(source.checkpoint, module + ".weight", size),
          source.loader.gains(source.checkpoint, module + "_bias", size), epsilon};
}

const float* VisionTower::load_rope_table(const TowerSource& source, const VitShape& shape) {
  require_sizes(source.spec, shape.head_dim % 8 == 0 && shape.head_dim <= kMaxPatchHeadDim);
  const int pairs = shape.head_dim / 4;
  std::vector<float> table;
  for (int place = 0; place < source.spec.max_tokens * source.spec.pool_side; ++place) {
    for (int pair = 0; pair < pairs; ++pair) {
      const double angle = place * std::pow(shape.rope_theta, -1.0 * pair / pairs);
      table.insert(table.end(), {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))});
    }
  }
  return source.loader.array(table);
}

void VisionTower::cut_patches(const Image& image, PatchGrid grid, int side, int frames) const {
  backend_.copy(pixels_, image.pixels.data(), image.pixels.size());
  const std::array<int32_t, 2> extent{0, grid.patches()};
  backend_.copy(extent_, extent.data(), sizeof(extent));
  const CutPatches cut{buffers_.wide, pixels_,          grid, side, frames, vision_.channels_first,
                       vision_.mean,  vision_.deviation};
  backend_.for_cells(grid.patches(), cut.width(), cut);
}

void VisionTower::look_up(const Matrix& table, const std::vector<int32_t>& indices) const {
  backend_.copy(indices_, indices.data(), indices.size() * sizeof(int32_t));
  backend_.embed({buffers_.branch, indices_, static_cast<int>(indices.size()), fetched(table)});
}

void VisionTower::project(Bf16* out, const Bf16* x, const Matrix& weights, int rows, int64_t out_stride) const {
  backend_.linear({out, out_stride > 0 ? out_stride : weights.outputs, x, weights.inputs, rows, fetched(weights)});
}

// Uses the paged attention kernel, with all keys and values in a single page. `extent_` holds {0, patches}, which
// serves as three arrays: the row starts {0, patches}, the page table {0}, and the sequence lengths {patches}.
void VisionTower::attend(Bf16* out, Bf16* q, Bf16* k, Bf16* v, int patches, const VitShape& shape, float scale) const {
  const int64_t width = int64_t{shape.heads} * shape.head_dim;
  backend_.attention({.q = q,
                      .out = out,
                      .q_row_stride = 3 * width,
                      .q_head_stride = shape.head_dim,
                      .out_row_stride = width,
                      .out_head_stride = shape.head_dim,
                      .cache = {.k = {k, 0, 3 * width, shape.head_dim},
                                .v = {v, 0, 3 * width, shape.head_dim},
                                .table = {extent_, 0, round_up(patches, 2 * kKeyTile), 0}},
                      .sequences = {extent_, extent_ + 1, 1, patches, patches},
                      .heads = shape.heads,
                      .kv_heads = shape.heads,
                      .head_dim = shape.head_dim,
                      .scale = scale,
                      .window_right = -1});
}

Matrix VisionTower::fetched(Matrix matrix) const {
  if (!on_host_) return matrix;
  backend_.copy(fetched_matrix_, matrix.tiles, matrix.bytes());
  matrix.tiles = fetched_matrix_;
  return matrix;
}

}  // namespace ampflash
