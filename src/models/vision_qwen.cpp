// Qwen3.5's vision tower: a transformer with LayerNorm and biases, and an MLP (the merger) that turns each square of
// patches into one token. The patches are ordered square by square, so the merger's input needs no rearranging.
#include <cmath>

#include "models/vision_tower.h"

namespace ampflash {
namespace {

using Activation = AddBias::Activation;

class QwenTower final : public VisionTower {
 public:
  QwenTower(const TowerSource& source, const QwenTowerSpec& spec);

  void encode(const Image& image, Bf16* features) const override;

 private:
  struct Linear {
    Matrix weights;
    const float* bias = nullptr;
  };
  struct Layer {
    std::vector<Matrix> qkv;  // one fused matrix, or separate Q, K and V as in Ollama's files
    const float* qkv_bias = nullptr;
    Linear attention_output;
    LayerNorm mlp_norm;
    Linear up;
    Linear down;
    LayerNorm next_norm;  // the next layer's first norm, or after the last layer the merger's
  };

  void load_patch_embedding(const TowerSource& source);
  void load_qkv(const TowerSource& source, const std::string& prefix, Layer& layer);
  void run_layer(const Layer& layer, PatchGrid grid) const;
  void apply(const Linear& linear, const Bf16* x, Bf16* out, int rows, Activation activation) const;
  // Computes residual += linear(x), and writes norm(residual) to `Buffers::normed`.
  void add_branch(const Linear& linear, const Bf16* x, int rows, const LayerNorm& norm) const;

  const QwenTowerSpec& spec_;
  const float* rope_table_;
  // The tower is built for video, so a patch spans several frames, which for an image are all the same. This holds one
  // matrix for all frames, or one for each frame as in GGUF files.
  std::vector<Linear> patch_projections_;
  const Bf16* position_table_ = nullptr;
  LayerNorm first_norm_;
  std::vector<Layer> layers_;
  Linear merger_up_;
  Linear merger_down_;
};

QwenTower::QwenTower(const TowerSource& source, const QwenTowerSpec& spec)
    : VisionTower(source, source.spec.pool_side * source.spec.pool_side, spec.hidden_size,
                  {spec.frames * source.spec.patch_values(), 3 * spec.hidden_size, spec.intermediate_size}),
      spec_(spec),
      rope_table_(load_rope_table(source, spec)) {
  const int hidden = spec.hidden_size;
  const auto linear = [&](const std::string& module, int outputs, int inputs) {
    return Linear{load_matrix(source, module, outputs, inputs),
                  source.loader.gains(source.checkpoint, module + "_bias", outputs)};
  };
  const auto norm = [&](const std::string& module) {
    return load_layer_norm(source, module, hidden, spec.norm_epsilon);
  };
  load_patch_embedding(source);
  first_norm_ = norm("blocks.0.norm1");
  for (int index = 0; index < spec.layers; ++index) {
    const std::string prefix = concat("blocks.", index, ".");
    layers_.push_back(
        {.attention_output = linear(prefix + "attn.proj", hidden, hidden),
         .mlp_norm = norm(prefix + "norm2"),
         .up = linear(prefix + "mlp.linear_fc1", spec.intermediate_size, hidden),
         .down = linear(prefix + "mlp.linear_fc2", hidden, spec.intermediate_size),
         .next_norm = norm(index + 1 < spec.layers ? concat("blocks.", index + 1, ".norm1") : "merger.norm")});
    load_qkv(source, prefix + "attn.", layers_.back());
  }
  const int merged = hidden * vision().pool_side * vision().pool_side;
  merger_up_ = linear("merger.linear_fc1", merged, merged);
  merger_down_ = linear("merger.linear_fc2", source.text_width, merged);
}

void QwenTower::load_patch_embedding(const TowerSource& source) {
  const int hidden = spec_.hidden_size;
  const int parts = source.checkpoint.has("patch_embed.proj.1.weight") ? spec_.frames : 1;
  for (int part = 0; part < parts; ++part) {
    const std::string module = part == 0 ? "patch_embed.proj" : concat("patch_embed.proj.", part);
    patch_projections_.push_back({load_matrix(source, module, hidden, spec_.frames / parts * vision().patch_values())});
  }
  patch_projections_[0].bias = source.loader.gains(source.checkpoint, "patch_embed.proj_bias", hidden);

  const int positions = spec_.table_side * spec_.table_side;
  const TensorView stored = source.checkpoint.tensor("pos_embed.weight", {positions, hidden}, Content::kWeights);
  std::vector<Bf16> table(size_t{1} * positions * hidden);
  for (int position = 0; position < positions; ++position) {
    for (int dim = 0; dim < hidden; ++dim) table[position * hidden + dim] = to_bf16(stored.number(position, dim));
  }
  position_table_ = source.loader.array(table);
}

void QwenTower::load_qkv(const TowerSource& source, const std::string& prefix, Layer& layer) {
  const bool is_split = source.checkpoint.has(prefix + "q.weight");
  const int outputs = (is_split ? 1 : 3) * spec_.hidden_size;
  std::vector<float> bias;
  for (const char* part : is_split ? std::vector{"q", "k", "v"} : std::vector<const char*>{"qkv"}) {
    layer.qkv.push_back(load_matrix(source, prefix + part, outputs, spec_.hidden_size));
    const TensorView stored = source.checkpoint.tensor(prefix + part + "_bias", {outputs}, Content::kGains);
    for (int output = 0; output < outputs; ++output) bias.push_back(stored.number(0, output));
  }
  layer.qkv_bias = source.loader.array(bias);
}

void QwenTower::encode(const Image& image, Bf16* features) const {
  const int pool_side = vision().pool_side;
  const PatchGrid grid{image.columns * pool_side, image.rows * pool_side, pool_side};
  cut_patches(image, grid, vision().patch_side, spec_.frames / static_cast<int>(patch_projections_.size()));
  backend().for_cells(
      grid.patches(), spec_.hidden_size,
      InterpolatePositions{buffers().residual, position_table_, grid, spec_.table_side, spec_.hidden_size});
  for (const Linear& part : patch_projections_) add_branch(part, buffers().wide, grid.patches(), first_norm_);
  for (const Layer& layer : layers_) run_layer(layer, grid);
  apply(merger_up_, buffers().normed, buffers().branch, image.tokens(), Activation::kExactGelu);
  apply(merger_down_, buffers().branch, features, image.tokens(), Activation::kNone);
}

void QwenTower::run_layer(const Layer& layer, PatchGrid grid) const {
  const int patches = grid.patches();
  const int hidden = spec_.hidden_size;
  Bf16* q = buffers().wide;
  Bf16* k = q + hidden;
  for (size_t part = 0; part < layer.qkv.size(); ++part)
    project(q + part * hidden, buffers().normed, layer.qkv[part], patches, int64_t{3} * hidden);
  backend().for_cells(patches, 3 * hidden / 2,
                      BiasAndRopePatches{q, layer.qkv_bias, rope_table_, grid, hidden, spec_.head_dim});
  attend(buffers().normed, q, k, k + hidden, patches, spec_, 1 / std::sqrt(static_cast<float>(spec_.head_dim)));
  add_branch(layer.attention_output, buffers().normed, patches, layer.mlp_norm);
  apply(layer.up, buffers().normed, buffers().wide, patches, Activation::kTanhGelu);
  add_branch(layer.down, buffers().wide, patches, layer.next_norm);
}

void QwenTower::apply(const Linear& linear, const Bf16* x, Bf16* out, int rows, Activation activation) const {
  project(out, x, linear.weights, rows);
  backend().for_cells(rows, linear.weights.outputs, AddBias{out, linear.bias, linear.weights.outputs, activation});
}

void QwenTower::add_branch(const Linear& linear, const Bf16* x, int rows, const LayerNorm& norm) const {
  project(buffers().branch, x, linear.weights, rows);
  backend().add_layer_norm(
      {buffers().normed, buffers().residual, buffers().branch, linear.bias, rows, spec_.hidden_size, norm});
}

}  // namespace

std::unique_ptr<VisionTower> QwenTowerSpec::load(const TowerSource& source) const {
  return std::make_unique<QwenTower>(source, *this);
}

}  // namespace ampflash
