// What Gemma-4-12B has in place of a vision tower. Each token's pixels pass through two matmuls, with norms and a
// position embedding between them. There is no attention here: an image's tokens interact only in the decoder.
#include <algorithm>

#include "models/vision_tower.h"

namespace ampflash {
namespace {

constexpr float kLayerNormEpsilon = 1e-5F;  // PyTorch's default; the config's epsilon is for the RMSNorm only

class PatchEmbedder final : public VisionTower {
 public:
  // The first LayerNorm is over a token's pixels, so the residual stream must be at least that wide.
  PatchEmbedder(const TowerSource& source, const PatchEmbedderSpec& spec)
      : VisionTower(source, 1, std::max(spec.hidden_size, source.spec.token_values()),
                    {spec.hidden_size, source.spec.token_values()}),
        spec_(spec),
        pixel_norm_(load_layer_norm(source, "patch_ln1", vision().token_values(), kLayerNormEpsilon)),
        dense_(load_matrix(source, "patch_dense", spec.hidden_size, vision().token_values())),
        dense_bias_(source.loader.gains(source.checkpoint, "patch_dense_bias", spec.hidden_size)),
        dense_norm_(load_layer_norm(source, "patch_ln2", spec.hidden_size, kLayerNormEpsilon)),
        position_table_(load_matrix(source, "pos_embedding", 2 * spec.positions, spec.hidden_size)),
        position_norm_(load_layer_norm(source, "pos_norm", spec.hidden_size, kLayerNormEpsilon)),
        ones_(source.loader.array(std::vector(spec.hidden_size, 1.0F))),
        projection_(load_matrix(source, "embedding_projection", source.text_width, spec.hidden_size)) {}

  void encode(const Image& image, Bf16* features) const override {
    const PatchGrid grid{image.columns, image.rows};
    const int rows = image.tokens();
    const int hidden = spec_.hidden_size;
    const auto [residual, normed, branch, wide] = buffers();
    cut_patches(image, grid, vision().token_side());
    backend().add_layer_norm({wide, residual, wide, nullptr, rows, dense_.inputs, pixel_norm_, true});
    project(branch, wide, dense_, rows);
    backend().add_layer_norm({branch, residual, branch, dense_bias_, rows, hidden, dense_norm_, true});

    // Add up the projected pixels, the x position's embedding and the y position's embedding. Each call adds one of
    // them and norms the sum so far, but only the last call's norm is used.
    AddLayerNormArgs add_term{normed, residual, branch, nullptr, rows, hidden, position_norm_, true};
    backend().add_layer_norm(add_term);
    add_term.starts_stream = false;
    for (int axis = 0; axis < 2; ++axis) {
      look_up(position_table_, position_rows(grid, axis));
      backend().add_layer_norm(add_term);
    }
    backend().add_norm({.normed = branch,
                        .residual = residual,
                        .branch = normed,
                        .rows = rows,
                        .width = hidden,
                        .starts_stream = true,
                        .next_norm = ones_,
                        .epsilon = spec_.norm_epsilon});
    project(features, branch, projection_, rows);
  }

 private:
  // For each token, the index in `position_table_` of the embedding of its x (axis 0) or y (axis 1) coordinate.
  [[nodiscard]] std::vector<int32_t> position_rows(PatchGrid grid, int axis) const {
    std::vector<int32_t> rows(grid.patches());
    for (int token = 0; token < grid.patches(); ++token) {
      const int place = axis == 0 ? grid.x(token) : grid.y(token);
      rows[token] = spec_.axes_first ? axis * spec_.positions + place : 2 * place + axis;
    }
    return rows;
  }

  const PatchEmbedderSpec& spec_;
  LayerNorm pixel_norm_;
  Matrix dense_;
  const float* dense_bias_;
  LayerNorm dense_norm_;
  Matrix position_table_;
  LayerNorm position_norm_;
  const float* ones_;  // the last RMSNorm has no weights
  Matrix projection_;
};

}  // namespace

std::unique_ptr<VisionTower> PatchEmbedderSpec::load(const TowerSource& source) const {
  return std::make_unique<PatchEmbedder>(source, *this);
}

}  // namespace ampflash
