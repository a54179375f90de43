#include "models/vision.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <stdexcept>

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr int kChannels = 3;

int patch_values(const VisionSpec& spec) { return kChannels * spec.patch_side * spec.patch_side; }

// The table for 2D RoPE, with the shape [positions][head_dim / 4][2 (cosine, sine)]. A patch's column is the position
// for half of a head's dimensions, and its row for the other half.
std::vector<float> rope_table_of(const VisionSpec& spec) {
  const int pairs = spec.head_dim / 4;
  std::vector<float> table;
  for (int place = 0; place < spec.longest_side(); ++place) {
    for (int pair = 0; pair < pairs; ++pair) {
      const double angle = place * std::pow(spec.rope_theta, -1.0 * pair / pairs);
      table.insert(table.end(), {static_cast<float>(std::cos(angle)), static_cast<float>(std::sin(angle))});
    }
  }
  return table;
}

// Cuts the image into patches, and scales its pixel values to [-1, 1]. Shape:
// [patches][patch_side][patch_side][channels].
std::vector<Bf16> patches_of(const Image& image, const VisionSpec& spec) {
  std::array<Bf16, 256> levels{};
  for (int level = 0; level < 256; ++level) levels[level] = to_bf16(2 * (static_cast<float>(level) / 255 - 0.5F));
  const int64_t run = int64_t{kChannels} * spec.patch_side;
  const int64_t columns = int64_t{image.columns} * spec.pool_side;
  std::vector<Bf16> patches(image.pixels.size());
  for (int64_t index = 0; index < std::ssize(patches) / run; ++index) {
    const int64_t line = index / columns;
    const int64_t patch = line / spec.patch_side * columns + index % columns;
    std::ranges::transform(std::span(image.pixels).subspan(index * run, run),
                           patches.begin() + (patch * spec.patch_side + line % spec.patch_side) * run,
                           [&](uint8_t level) { return levels[level]; });
  }
  return patches;
}

}  // namespace

void check_vision(const VisionSpec& spec) {
  if (spec.head_dim % 8 == 0 && spec.head_dim <= kMaxPatchHeadDim && spec.hidden_size % 8 == 0 &&
      spec.hidden_size <= kMaxHiddenSize && spec.intermediate_size % 8 == 0 && patch_values(spec) % 8 == 0) {
    return;
  }
  throw Error(concat(spec.checkpoint.source,
                     ": the vision tower's widths must be multiples of 8, with heads of at most ", kMaxPatchHeadDim,
                     "; pass --language-model-only to serve text"));
}

VisionTower::VisionTower(const ModelSource& source, Loader& matrices, bool on_host, const VisionSpec& spec,
                         int text_width, int max_tokens)
    : spec_(spec), on_host_(on_host), max_tokens_(max_tokens), rope_table_(source.loader.array(rope_table_of(spec))) {
  const Checkpoint& checkpoint = source.checkpoint;
  const int hidden = spec.hidden_size;
  const int attended = spec.heads * spec.head_dim;
  const auto matrix = [&](const std::string& module, int outputs, int inputs) {
    const Matrix loaded =
        matrices.matrix({{{{checkpoint, module, outputs, inputs}, {0, outputs}}}, Join::kStacked, {0, inputs}});
    largest_matrix_ = std::max(largest_matrix_, loaded.bytes());
    return loaded;
  };
  patch_projection_ = matrix("input_proj", hidden, patch_values(spec));
  position_embeddings_ = {matrix("columns", spec.longest_side(), hidden), matrix("rows", spec.longest_side(), hidden)};
  for (int index = 0; index < spec.layers; ++index) {
    const std::string prefix = concat("layers.", index, ".");
    const auto norm = [&](const char* name, int size) {
      return source.loader.gains(checkpoint, prefix + name + ".weight", size);
    };
    const auto linear = [&](const char* name, int outputs, int inputs) {
      const auto bound = [&](const char* which) {
        return checkpoint.tensor(prefix + name + which, {1}, Content::kGains).number(0, 0);
      };
      ClampedLinear loaded{matrix(prefix + name, outputs, inputs)};
      if (spec.clipped)
        loaded.bounds = {bound(".input_min"), bound(".input_max"), bound(".output_min"), bound(".output_max")};
      return loaded;
    };
    layers_.push_back({norm("input_layernorm", hidden),
                       {linear("self_attn.k_proj", attended, hidden), linear("self_attn.v_proj", attended, hidden),
                        linear("self_attn.q_proj", attended, hidden)},
                       norm("self_attn.q_norm", spec.head_dim),
                       norm("self_attn.k_norm", spec.head_dim),
                       linear("self_attn.o_proj", hidden, attended),
                       norm("post_attention_layernorm", hidden),
                       norm("pre_feedforward_layernorm", hidden),
                       linear("mlp.gate_proj", spec.intermediate_size, hidden),
                       linear("mlp.up_proj", spec.intermediate_size, hidden),
                       linear("mlp.down_proj", hidden, spec.intermediate_size),
                       norm("post_feedforward_layernorm", hidden)});
  }
  if (spec.standardize) {
    bias_ = source.loader.gains(checkpoint, "std_bias", hidden);
    scale_ = source.loader.gains(checkpoint, "std_scale", hidden);
  }
  projection_ = matrix("embedding_projection", text_width, hidden);

  Arena counter;
  take_buffers(counter, max_tokens);
  Arena arena(Buffer(source.scratch.lease().take<std::byte>(counter.used()), [](std::byte*) {}));
  buffers_ = take_buffers(arena, max_tokens);
}

VisionTower::Buffers VisionTower::take_buffers(Arena& arena, int tokens) const {
  const size_t patches = size_t{1} * spec_.max_tokens * spec_.pool_side * spec_.pool_side;
  const int attended = spec_.heads * spec_.head_dim;
  Bf16* shared = arena.take<Bf16>(patches * std::max({3 * attended, 2 * spec_.intermediate_size, patch_values(spec_)}));
  return {.residual = arena.take<float>(patches * spec_.hidden_size),
          .normed = arena.take<Bf16>(patches * spec_.hidden_size),
          .branch = arena.take<Bf16>(patches * spec_.hidden_size),
          .pixels = shared,
          .kvq = shared,
          .gate_up = shared,
          .head_outputs = arena.take<Bf16>(patches * attended),
          .indices = arena.take<int32_t>(patches),
          .matrix = arena.take<std::byte>(largest_matrix_),
          .features = arena.take<Bf16>(size_t{1} * tokens * projection_.outputs)};
}

// One image's forward pass through the tower.
class VisionTower::Run {
 public:
  Run(const VisionTower& tower, Backend& backend, const Image& image)
      : tower_(tower),
        spec_(tower.spec_),
        backend_(backend),
        buffers_(tower.buffers_),
        image_(image),
        columns_(image.columns * spec_.pool_side),
        patches_(image.tokens() * spec_.pool_side * spec_.pool_side) {}

  void encode(Bf16* features) {
    const std::vector<Layer>& layers = tower_.layers_;
    embed_patches(layers[0].attention_input_norm);
    upload(buffers_.indices, std::vector{0, patches_});
    for (size_t index = 0; index < layers.size(); ++index) {
      // A layer's last kernel also applies the next layer's input norm. The last layer has no next one, so it applies
      // layer 0's norm, whose result goes unused.
      run_layer(layers[index], layers[(index + 1) % layers.size()].attention_input_norm);
    }
    backend_.pool_patches({buffers_.normed, buffers_.residual, image_.tokens(), columns_, spec_.pool_side,
                           spec_.hidden_size, tower_.bias_, tower_.scale_, spec_.norm_epsilon});
    project(features, tower_.projection_.outputs, buffers_.normed, tower_.projection_, image_.tokens());
  }

 private:
  void embed_patches(const float* next_norm) {
    upload(buffers_.pixels, patches_of(image_, spec_));
    project(buffers_.branch, spec_.hidden_size, buffers_.pixels, tower_.patch_projection_, patches_);
    add_branch(nullptr, next_norm, true);
    for (int axis = 0; axis < 2; ++axis) {
      std::vector<int32_t> places(patches_);
      for (int patch = 0; patch < patches_; ++patch) places[patch] = axis == 0 ? patch % columns_ : patch / columns_;
      upload(buffers_.indices, places);
      backend_.embed({buffers_.branch, buffers_.indices, patches_, fetched(tower_.position_embeddings_[axis])});
      add_branch(nullptr, next_norm);
    }
  }

  void run_layer(const Layer& layer, const float* next_norm) {
    const int64_t attended = int64_t{spec_.heads} * spec_.head_dim;
    for (int part = 0; part < 3; ++part)
      apply(layer.kvq[part], buffers_.normed, buffers_.kvq + part * attended, 3 * attended);
    backend_.rope_patches({buffers_.kvq, patches_, columns_, spec_.heads, spec_.head_dim, layer.q_norm, layer.k_norm,
                           spec_.norm_epsilon, tower_.rope_table_});
    attend();
    apply(layer.attention_output, buffers_.head_outputs, buffers_.branch, spec_.hidden_size);
    add_branch(layer.attention_output_norm, layer.mlp_input_norm);
    const int width = spec_.intermediate_size;
    Bf16* ups = buffers_.gate_up + int64_t{patches_} * width;
    apply(layer.gate, buffers_.normed, buffers_.gate_up, width);
    apply(layer.up, buffers_.normed, ups, width);
    backend_.for_cells(patches_, width, GateLayerInputs{buffers_.gate_up, width, ups, width});
    apply(layer.down, buffers_.gate_up, buffers_.branch, spec_.hidden_size);
    add_branch(layer.mlp_output_norm, next_norm);
  }

  // Runs a matmul, clamping its input and output if `linear` has bounds. `x` is normally clamped in place. But several
  // matmuls with different bounds read `buffers_.normed`, so that input is clamped into `buffers_.branch` instead.
  void apply(const ClampedLinear& linear, Bf16* x, Bf16* out, int64_t out_stride) {
    const Matrix& weights = linear.weights;
    if (!linear.bounds) {
      project(out, out_stride, x, weights, patches_);
      return;
    }
    const auto [input_low, input_high, low, high] = *linear.bounds;
    Bf16* clamped = x == buffers_.normed ? buffers_.branch : x;
    backend_.for_cells(patches_, weights.inputs, ClampRows{clamped, x, weights.inputs, input_low, input_high});
    project(out, out_stride, clamped, weights, patches_);
    backend_.for_cells(patches_, weights.outputs, ClampRows{out, out, out_stride, low, high});
  }

  // Runs the paged attention kernel on one image, treating the K and V projections' output as a single page.
  // `buffers_.indices` holds {0, patch count}. The pair serves as the row starts, the 0 also as the page table, and the
  // patch count also as the sequence length.
  void attend() {
    const int64_t width = int64_t{spec_.heads} * spec_.head_dim;
    backend_.attention({.q = buffers_.kvq + 2 * width,
                        .out = buffers_.head_outputs,
                        .q_row_stride = 3 * width,
                        .q_head_stride = spec_.head_dim,
                        .out_row_stride = width,
                        .out_head_stride = spec_.head_dim,
                        .cache = {.k = {buffers_.kvq, 0, 3 * width, spec_.head_dim},
                                  .v = {buffers_.kvq + width, 0, 3 * width, spec_.head_dim},
                                  .table = {buffers_.indices, 0, round_up(patches_, 2 * kKeyTile), 0}},
                        .sequences = {buffers_.indices, buffers_.indices + 1, 1, patches_, patches_},
                        .heads = spec_.heads,
                        .kv_heads = spec_.heads,
                        .head_dim = spec_.head_dim,
                        .window_right = -1});
  }

  void project(Bf16* out, int64_t out_stride, const Bf16* x, const Matrix& weights, int rows) {
    backend_.linear({out, out_stride, x, weights.inputs, rows, fetched(weights)});
  }

  void add_branch(const float* branch_norm, const float* next_norm, bool starts_stream = false) {
    backend_.add_norm({.normed = buffers_.normed,
                       .residual = buffers_.residual,
                       .branch = buffers_.branch,
                       .rows = patches_,
                       .width = spec_.hidden_size,
                       .starts_stream = starts_stream,
                       .branch_norm = branch_norm,
                       .next_norm = next_norm,
                       .epsilon = spec_.norm_epsilon});
  }

  Matrix fetched(Matrix matrix) {
    if (!tower_.on_host_) return matrix;
    backend_.copy(buffers_.matrix, matrix.tiles, matrix.bytes());
    matrix.tiles = buffers_.matrix;
    return matrix;
  }

  template <typename T>
  void upload(T* destination, const std::vector<T>& values) {
    backend_.copy(destination, values.data(), values.size() * sizeof(T));
  }

  const VisionTower& tower_;
  const VisionSpec& spec_;
  Backend& backend_;
  const Buffers& buffers_;
  const Image& image_;
  int columns_;
  int patches_;
};

const Bf16* VisionTower::encode(Backend& backend, const Image& image, int earlier_tokens) const {
  if (earlier_tokens + image.tokens() > max_tokens_) throw std::logic_error("a step has too many image tokens");
  Bf16* features = buffers_.features + int64_t{earlier_tokens} * projection_.outputs;
  Run(*this, backend, image).encode(features);
  return features;
}

}  // namespace ampflash
