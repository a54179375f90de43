#include "models/layer_inputs.h"

#include <cmath>

namespace ampflash {
namespace {

// Returns the buffer for the per-layer embeddings. Every call returns the same one, so each LayerInputBlock reads what
// LayerInputs::make wrote.
Bf16* take_inputs(Scratch& scratch, const DecoderSpec& spec) {
  return scratch.take_for_pass<Bf16>(scratch.max_rows() * spec.layer_inputs_width());
}

// Computes projection(gelu(gate(x)) * e), where x is the residual stream and e is this layer's per-layer embedding. The
// matrices are small, so every rank holds them whole.
class LayerInputBlock final : public Block {
 public:
  explicit LayerInputBlock(const LayerSource& source)
      : spec_(source.decoder),
        layer_(source.index),
        gate_(source.replicated(
            source.linear(source.names().layer_input_gate, spec_.layer_input_size, spec_.hidden_size))),
        projection_(source.replicated(
            source.linear(source.names().layer_input_output, spec_.hidden_size, spec_.layer_input_size))),
        inputs_(take_inputs(source.scratch, spec_)),
        gated_(source.scratch.lease().take<Bf16>(source.scratch.max_rows() * spec_.layer_input_size)) {}

  void forward(ResidualStream& stream) const override {
    const int64_t size = spec_.layer_input_size;
    const int64_t stride = spec_.layer_inputs_width();
    // `gate_` takes the residual stream without a norm, so have a bf16 copy of the stream written to `branch`.
    stream.copy_to(stream.pass().activations.branch, spec_.hidden_size);
    stream.for_each_micro_batch([&](MicroBatch& batch) {
      batch.matmul(gated_, batch.branch(), gate_);
      batch.backend().for_cells(batch.rows(), spec_.layer_input_size,
                                GateLayerInputs{gated_, size, batch.part_of(inputs_, stride) + layer_ * size, stride});
      batch.write_replicated_branch(gated_, projection_);
    });
  }

  [[nodiscard]] WeightsRead weights_read() const override { return {gate_, projection_}; }

 private:
  const DecoderSpec& spec_;
  int layer_;
  Matrix gate_;
  Matrix projection_;
  const Bf16* inputs_;
  Bf16* gated_;
};

}  // namespace

LayerInputs::LayerInputs(const ModelSource& source, const TargetSpec& spec)
    : spec_(spec),
      table_(source,
             TokenTable::require_floats({source.checkpoint,
                                         spec.decoder.prefix + spec.decoder.traits().names.layer_input_embedding,
                                         spec.vocab_size, spec.decoder.layer_inputs_width()}),
             spec.table_codec) {
  const DecoderSpec& decoder = spec.decoder;
  const TensorNames& names = decoder.traits().names;
  projection_ = source.replicated({source.checkpoint, decoder.prefix + names.layer_input_projection,
                                   decoder.layer_inputs_width(), decoder.hidden_size});
  norm_ = source.loader.gains(source.checkpoint, decoder.prefix + names.layer_input_norm + ".weight",
                              decoder.layer_input_size);
  inputs_ = take_inputs(source.scratch, decoder);
  projected_ = source.scratch.lease().take<Bf16>(source.scratch.max_rows() * decoder.layer_inputs_width());
}

void LayerInputs::make(const Pass& pass, const TokenId* tokens) const {
  const DecoderSpec& decoder = spec_.decoder;
  table_.embed_own(pass, tokens, inputs_);
  // The per-layer embeddings can be wider than hidden_size, so they are all-reduced in parts. A part is no larger than
  // a block's all-reduce: hidden_size values for each row of this pass, or of the largest round if that has more rows.
  const int64_t size = int64_t{pass.rows()} * decoder.layer_inputs_width();
  const int64_t part = int64_t{std::max(pass.rows(), kMaxLogitRows)} * decoder.hidden_size;
  for (int64_t first = 0; first < size; first += part) {
    pass.rank.collective->all_reduce(inputs_ + first, std::min(part, size - first), pass.row_invariant);
  }
  MicroBatch(pass, decoder.hidden_size).matmul(projected_, pass.activations.branch, projection_);
  const auto layers = static_cast<int>(decoder.layers.size());
  pass.backend().for_cells(
      pass.rows(), layers,
      MixLayerInputs{.inputs = inputs_,
                     .projected = projected_,
                     .layers = layers,
                     .size = decoder.layer_input_size,
                     .projected_scale = spec_.embedding_scale / std::sqrt(static_cast<float>(decoder.hidden_size)),
                     .norm = norm_,
                     .epsilon = decoder.norm_epsilon});
}

std::unique_ptr<Block> load_layer_input_block(const LayerSource& source) {
  return source.decoder.layer_input_size > 0 ? std::make_unique<LayerInputBlock>(source) : nullptr;
}

}  // namespace ampflash
