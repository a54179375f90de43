// Gemma-4's vision tower: a transformer with RMSNorm and a gated MLP, whose patches are average-pooled into tokens.
#include <array>
#include <optional>

#include "models/vision_tower.h"

namespace ampflash {
namespace {

class GemmaTower final : public VisionTower {
 public:
  GemmaTower(const TowerSource& source, const GemmaTowerSpec& spec);

  void encode(const Image& image, Bf16* features) const override;

 private:
  // In Gemma-4 E2B and E4B, every linear module of the vision encoder has its own bounds for clamping its input and
  // output. So Q, K and V cannot be fused into one matmul.
  struct ClampedLinear {
    Matrix weights;
    std::optional<std::array<float, 4>> bounds;
  };
  struct Layer {
    const float* attention_input_norm;
    std::array<ClampedLinear, 3> kvq;
    const float* q_norm;
    const float* k_norm;
    ClampedLinear attention_output;
    const float* attention_output_norm;
    const float* mlp_input_norm;
    ClampedLinear gate;
    ClampedLinear up;
    ClampedLinear down;
    const float* mlp_output_norm;
  };

  Layer load_layer(const TowerSource& source, const std::string& prefix);
  void embed_patches(const Image& image, PatchGrid grid) const;
  void run_layer(const Layer& layer, PatchGrid grid, const float* next_norm) const;
  void apply(const ClampedLinear& linear, Bf16* x, Bf16* out, int rows, int64_t out_stride) const;
  void add_branch(int rows, const float* branch_norm, const float* next_norm, bool starts_stream = false) const;

  const GemmaTowerSpec& spec_;
  const float* rope_table_;
  Matrix patch_projection_;
  std::array<Matrix, 2> position_embeddings_;  // one table indexed by a patch's column, one by its row
  std::vector<Layer> layers_;
  const float* bias_ = nullptr;
  const float* scale_ = nullptr;
  Matrix projection_;
};

GemmaTower::GemmaTower(const TowerSource& source, const GemmaTowerSpec& spec)
    : VisionTower(source, source.spec.pool_side * source.spec.pool_side, spec.hidden_size,
                  {source.spec.patch_values(), 4 * spec.heads * spec.head_dim, 2 * spec.intermediate_size}),
      spec_(spec),
      rope_table_(load_rope_table(source, spec)) {
  const int hidden = spec.hidden_size;
  const int longest_side = vision().max_tokens * vision().pool_side;
  patch_projection_ = load_matrix(source, "input_proj", hidden, vision().patch_values());
  position_embeddings_ = {load_matrix(source, "columns", longest_side, hidden),
                          load_matrix(source, "rows", longest_side, hidden)};
  for (int index = 0; index < spec.layers; ++index)
    layers_.push_back(load_layer(source, concat("layers.", index, ".")));
  if (spec.standardize) {
    bias_ = source.loader.gains(source.checkpoint, "std_bias", hidden);
    scale_ = source.loader.gains(source.checkpoint, "std_scale", hidden);
  }
  projection_ = load_matrix(source, "embedding_projection", source.text_width, hidden);
}

GemmaTower::Layer GemmaTower::load_layer(const TowerSource& source, const std::string& prefix) {
  const int hidden = spec_.hidden_size;
  const int attended = spec_.heads * spec_.head_dim;
  const auto norm = [&](const char* name, int size) {
    return source.loader.gains(source.checkpoint, prefix + name + ".weight", size);
  };
  const auto linear = [&](const char* name, int outputs, int inputs) {
    const auto bound = [&](const char* which) {
      return source.checkpoint.tensor(prefix + name + which, {1}, Content::kGains).number(0, 0);
    };
    ClampedLinear loaded{load_matrix(source, prefix + name, outputs, inputs)};
    if (spec_.clipped)
      loaded.bounds = {bound(".input_min"), bound(".input_max"), bound(".output_min"), bound(".output_max")};
    return loaded;
  };
  return {norm("input_layernorm", hidden),
          {linear("self_attn.k_proj", attended, hidden), linear("self_attn.v_proj", attended, hidden),
           linear("self_attn.q_proj", attended, hidden)},
          norm("self_attn.q_norm", spec_.head_dim),
          norm("self_attn.k_norm", spec_.head_dim),
          linear("self_attn.o_proj", hidden, attended),
          norm("post_attention_layernorm", hidden),
          norm("pre_feedforward_layernorm", hidden),
          linear("mlp.gate_proj", spec_.intermediate_size, hidden),
          linear("mlp.up_proj", spec_.intermediate_size, hidden),
          linear("mlp.down_proj", hidden, spec_.intermediate_size),
          norm("post_feedforward_layernorm", hidden)};
}

void GemmaTower::encode(const Image& image, Bf16* features) const {
  const int pool_side = vision().pool_side;
  const PatchGrid grid{image.columns * pool_side, image.rows * pool_side};
  embed_patches(image, grid);
  for (size_t index = 0; index < layers_.size(); ++index) {
    // A layer's last kernel also applies the next layer's input norm. The last layer has no next one, so it applies
    // layer 0's norm, whose result goes unused.
    run_layer(layers_[index], grid, layers_[(index + 1) % layers_.size()].attention_input_norm);
  }
  backend().pool_patches({buffers().normed, buffers().residual, image.tokens(), grid.columns, pool_side,
                          spec_.hidden_size, bias_, scale_, spec_.norm_epsilon});
  project(features, buffers().normed, projection_, image.tokens());
}

void GemmaTower::embed_patches(const Image& image, PatchGrid grid) const {
  const int patches = grid.patches();
  const float* next_norm = layers_[0].attention_input_norm;
  cut_patches(image, grid, vision().patch_side);
  project(buffers().branch, buffers().wide, patch_projection_, patches);
  add_branch(patches, nullptr, next_norm, true);
  for (int axis = 0; axis < 2; ++axis) {
    std::vector<int32_t> places(patches);
    for (int patch = 0; patch < patches; ++patch) places[patch] = axis == 0 ? grid.x(patch) : grid.y(patch);
    look_up(position_embeddings_[axis], places);
    add_branch(patches, nullptr, next_norm);
  }
}

void GemmaTower::run_layer(const Layer& layer, PatchGrid grid, const float* next_norm) const {
  const int patches = grid.patches();
  const int64_t attended = int64_t{spec_.heads} * spec_.head_dim;
  Bf16* kvq = buffers().wide;
  Bf16* head_outputs = kvq + 3 * attended * patches;
  for (int part = 0; part < 3; ++part)
    apply(layer.kvq[part], buffers().normed, kvq + part * attended, patches, 3 * attended);
  backend().rope_patches({kvq, patches, grid.columns, spec_.heads, spec_.head_dim, layer.q_norm, layer.k_norm,
                          spec_.norm_epsilon, rope_table_});
  attend(head_outputs, kvq + 2 * attended, kvq, kvq + attended, patches, spec_, 1);
  apply(layer.attention_output, head_outputs, buffers().branch, patches, spec_.hidden_size);
  add_branch(patches, layer.attention_output_norm, layer.mlp_input_norm);

  const int width = spec_.intermediate_size;
  Bf16* gates = buffers().wide;
  Bf16* ups = gates + int64_t{patches} * width;
  apply(layer.gate, buffers().normed, gates, patches, width);
  apply(layer.up, buffers().normed, ups, patches, width);
  backend().for_cells(patches, width, GateLayerInputs{gates, width, ups, width});
  apply(layer.down, gates, buffers().branch, patches, spec_.hidden_size);
  add_branch(patches, layer.mlp_output_norm, next_norm);
}

// Runs a matmul, clamping its input and output if `linear` has bounds. `x` is normally clamped in place. But several
// matmuls with different bounds read `Buffers::normed`, so that input is clamped into `Buffers::branch` instead.
void GemmaTower::apply(const ClampedLinear& linear, Bf16* x, Bf16* out, int rows, int64_t out_stride) const {
  const Matrix& weights = linear.weights;
  if (!linear.bounds) {
    project(out, x, weights, rows, out_stride);
    return;
  }
  const auto [input_low, input_high, low, high] = *linear.bounds;
  Bf16* clamped = x == buffers().normed ? buffers().branch : x;
  backend().for_cells(rows, weights.inputs, ClampRows{clamped, x, weights.inputs, input_low, input_high});
  project(out, clamped, weights, rows, out_stride);
  backend().for_cells(rows, weights.outputs, ClampRows{out, out, out_stride, low, high});
}

void GemmaTower::add_branch(int rows, const float* branch_norm, const float* next_norm, bool starts_stream) const {
  backend().add_norm({.normed = buffers().normed,
                      .residual = buffers().residual,
                      .branch = buffers().branch,
                      .rows = rows,
                      .width = spec_.hidden_size,
                      .starts_stream = starts_stream,
                      .branch_norm = branch_norm,
                      .next_norm = next_norm,
                      .epsilon = spec_.norm_epsilon});
}

}  // namespace

std::unique_ptr<VisionTower> GemmaTowerSpec::load(const TowerSource& source) const {
  return std::make_unique<GemmaTower>(source, *this);
}

}  // namespace ampflash
