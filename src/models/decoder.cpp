#include "models/decoder.h"

#include <algorithm>

namespace ampflash {

Decoder::Decoder(Loader& loader, const Checkpoint& checkpoint, const DecoderSpec& spec, Shard shard,
                 int first_cached_layer)
    : spec_(spec),
      first_cached_layer_(first_cached_layer),
      final_norm_(loader.gains(checkpoint, spec.prefix + "norm.weight", spec.hidden_size)) {
  for (int layer = 0; layer < std::ssize(spec.layers); ++layer) {
    layers_.push_back(load_layer(loader, checkpoint, spec, layer, shard));
  }
}

void Decoder::forward(const Pass& pass, float embedding_scale, std::span<const int> taps) const {
  AddNormArgs start = add_norm_args(pass, nullptr, layers_[0].attention_input_norm);
  start.starts_stream = true;
  start.scale = embedding_scale;
  pass.backend().add_norm(start);

  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    const LayerWeights& weights = layers_[layer];
    attend(pass, layer);
    pass.backend().add_norm(add_norm_args(pass, weights.attention_output_norm, weights.mlp_input_norm));
    feed_forward(pass, layer);

    const bool last = layer + 1 == std::ssize(layers_);
    AddNormArgs end =
        add_norm_args(pass, weights.mlp_output_norm, last ? final_norm_ : layers_[layer + 1].attention_input_norm);
    end.scale = weights.scalar;
    if (const auto tap = std::ranges::find(taps, layer); tap != taps.end()) {
      end.tap = pass.activations.taps + (tap - taps.begin()) * spec_.hidden_size;
      end.tap_stride = std::ssize(taps) * spec_.hidden_size;
    }
    pass.backend().add_norm(end);
  }
}

void Decoder::attend(const Pass& pass, int layer) const {
  const Activations& act = pass.activations;
  pass.project(act.wide, act.normed, layers_[layer].kvq);
  pass.backend().rotate(rotate_args(pass, layer));
  AttentionArgs attention = attention_args(pass, layer);
  attention.q = act.wide + kv_width(layer);
  attention.out = act.attended;
  pass.backend().attention(attention);
  pass.project(act.branch, act.attended, layers_[layer].attention_output);
  pass.sum_branch(spec_.hidden_size);
}

void Decoder::feed_forward(const Pass& pass, int layer) const {
  const Activations& act = pass.activations;
  pass.project(act.wide, act.normed, layers_[layer].gate_up,
               spec_.family == Family::kGemma4 ? Epilogue::kGatedGelu : Epilogue::kGatedSilu);
  pass.project(act.branch, act.wide, layers_[layer].down);
  pass.sum_branch(spec_.hidden_size);
}

void Decoder::cache_context(const Pass& pass) const {
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    pass.project(pass.activations.wide, pass.activations.normed, layers_[layer].kvq.first_outputs(kv_width(layer)));
    RotateArgs rotate = rotate_args(pass, layer);
    rotate.heads = 0;
    rotate.row_stride = kv_width(layer);
    pass.backend().rotate(rotate);
  }
}

size_t Decoder::matrix_bytes() const {
  size_t bytes = 0;
  for (const LayerWeights& weights : layers_) {
    bytes += weights.kvq.bytes() + weights.attention_output.bytes() + weights.gate_up.bytes() + weights.down.bytes();
  }
  return bytes;
}

void Decoder::widen(Widths& widths) const {
  for (const LayerWeights& weights : layers_) {
    widths.wide = std::max<int64_t>({widths.wide, weights.kvq.outputs, weights.down.inputs});
    widths.attended = std::max<int64_t>(widths.attended, weights.attention_output.inputs);
  }
}

void Decoder::describe(const Pass& pass, Workload& workload) const {
  for (int layer = 0; layer < std::ssize(layers_); ++layer) {
    const LayerWeights& weights = layers_[layer];
    workload.attention.push_back(attention_args(pass, layer));
    workload.max_inputs =
        std::max({workload.max_inputs, weights.kvq.inputs, weights.attention_output.inputs, weights.down.inputs});
  }
  workload.max_rows = std::max(workload.max_rows, pass.rows());
}

int Decoder::kv_width(int layer) const { return layers_[layer].kvq.outputs - layers_[layer].attention_output.inputs; }

AddNormArgs Decoder::add_norm_args(const Pass& pass, const float* branch_norm, const float* next_norm) const {
  return {.normed = pass.activations.normed,
          .residual = pass.activations.residual,
          .branch = pass.activations.branch,
          .rows = pass.rows(),
          .width = spec_.hidden_size,
          .branch_norm = branch_norm,
          .next_norm = next_norm,
          .epsilon = spec_.norm_epsilon};
}

RotateArgs Decoder::rotate_args(const Pass& pass, int layer) const {
  const LayerSpec& shape = spec_.layers[layer];
  const LayerWeights& weights = layers_[layer];
  Bf16* keys = pass.activations.wide;
  return {.q = keys + kv_width(layer),
          .k = keys,
          .v = shape.values_from_keys ? keys : keys + kv_width(layer) / 2,
          .row_stride = weights.kvq.outputs,
          .heads = weights.heads,
          .kv_heads = weights.kv_heads,
          .head_dim = shape.head_dim,
          .q_norm = weights.q_norm,
          .k_norm = weights.k_norm,
          .normalise_values = spec_.family == Family::kGemma4,
          .epsilon = spec_.norm_epsilon,
          .frequencies = weights.rope_frequencies,
          .magnitude = shape.rope_magnitude,
          .cache = pass.cache.layer(first_cached_layer_ + layer),
          .sequences = pass.sequences};
}

AttentionArgs Decoder::attention_args(const Pass& pass, int layer) const {
  const LayerSpec& shape = spec_.layers[layer];
  const LayerWeights& weights = layers_[layer];
  return {.q_row_stride = weights.kvq.outputs,
          .q_head_stride = shape.head_dim,
          .out_row_stride = weights.attention_output.inputs,
          .out_head_stride = shape.head_dim,
          .cache = pass.cache.layer(first_cached_layer_ + layer),
          .sequences = pass.sequences,
          .heads = weights.heads,
          .kv_heads = weights.kv_heads,
          .head_dim = shape.head_dim,
          .scale = shape.score_scale,
          .window_left = shape.window - 1,
          .window_right = shape.causal ? 0 : -1,
          .row_invariant = pass.row_invariant};
}

}  // namespace ampflash
