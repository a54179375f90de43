#include "models/layer_weights.h"

#include "core/errors.h"

namespace ampflash {
namespace {

class LayerLoader {
 public:
  LayerLoader(Loader& loader, const Checkpoint& checkpoint, const DecoderSpec& spec, int index, Shard shard)
      : loader_(loader),
        checkpoint_(checkpoint),
        spec_(spec),
        layer_(spec.layers[index]),
        prefix_(concat(spec.prefix, "layers.", index, ".")),
        shard_(shard) {}

  void load_attention(LayerWeights& weights) const {
    const HeadShare share(layer_, shard_);
    const auto dims_of = [&](Range heads) {
      return Range{heads.first * layer_.head_dim, heads.count * layer_.head_dim};
    };
    const int hidden = spec_.hidden_size;
    const int q_width = layer_.heads * layer_.head_dim;
    const int kv_width = layer_.kv_heads * layer_.head_dim;
    std::vector<MatrixPart> parts{{stored("self_attn.k_proj", kv_width, hidden), dims_of(share.kv_heads)}};
    if (!layer_.values_from_keys)
      parts.push_back({stored("self_attn.v_proj", kv_width, hidden), dims_of(share.kv_heads)});
    parts.push_back({stored("self_attn.q_proj", q_width, hidden), dims_of(share.heads)});

    weights.heads = share.heads.count;
    weights.kv_heads = share.kv_heads.count;
    weights.kvq = loader_.matrix({parts, Join::kStacked, {0, hidden}, spec_.float_codec});
    weights.attention_output = reduction("self_attn.o_proj", q_width);
    weights.rope_frequencies = loader_.array(layer_.rope_frequencies);
    if (spec_.family == Family::kLlama) return;
    weights.q_norm = norm("self_attn.q_norm", layer_.head_dim);
    weights.k_norm = norm("self_attn.k_norm", layer_.head_dim);
  }

  void load_mlp(LayerWeights& weights) const {
    const int hidden = spec_.hidden_size;
    const int width = spec_.intermediate_size;
    const std::vector<MatrixPart> parts{{stored("mlp.gate_proj", width, hidden), share_of(width, shard_)},
                                        {stored("mlp.up_proj", width, hidden), share_of(width, shard_)}};
    weights.gate_up = loader_.matrix({parts, Join::kInterleaved, {0, hidden}, spec_.float_codec});
    weights.down = reduction("mlp.down_proj", width);
  }

  // post_attention_layernorm follows the attention in Gemma, but precedes the MLP in the others.
  void load_norms(LayerWeights& weights) const {
    const int hidden = spec_.hidden_size;
    weights.attention_input_norm = norm("input_layernorm", hidden);
    if (spec_.family != Family::kGemma4) {
      weights.mlp_input_norm = norm("post_attention_layernorm", hidden);
      return;
    }
    weights.attention_output_norm = norm("post_attention_layernorm", hidden);
    weights.mlp_input_norm = norm("pre_feedforward_layernorm", hidden);
    weights.mlp_output_norm = norm("post_feedforward_layernorm", hidden);
    weights.scalar = checkpoint_.tensor(prefix_ + "layer_scalar", {1}, Content::kGains).number(0, 0);
  }

 private:
  [[nodiscard]] StoredLinear stored(const char* module, int outputs, int inputs) const {
    return {checkpoint_, prefix_ + module, outputs, inputs};
  }

  [[nodiscard]] const float* norm(const char* module, int size) const {
    return loader_.gains(checkpoint_, prefix_ + module + ".weight", size);
  }

  // The last matrix of a branch: each rank takes some of its inputs, and the ranks' results are added.
  [[nodiscard]] Matrix reduction(const char* module, int inputs) const {
    const MatrixPart whole{stored(module, spec_.hidden_size, inputs), {0, spec_.hidden_size}};
    return loader_.matrix({{whole}, Join::kStacked, share_of(inputs, shard_), spec_.float_codec});
  }

  Loader& loader_;
  const Checkpoint& checkpoint_;
  const DecoderSpec& spec_;
  const LayerSpec& layer_;
  std::string prefix_;
  Shard shard_;
};

}  // namespace

LayerWeights load_layer(Loader& loader, const Checkpoint& checkpoint, const DecoderSpec& spec, int index, Shard shard) {
  const LayerLoader layer(loader, checkpoint, spec, index, shard);
  LayerWeights weights;
  layer.load_norms(weights);
  layer.load_attention(weights);
  layer.load_mlp(weights);
  return weights;
}

}  // namespace ampflash
