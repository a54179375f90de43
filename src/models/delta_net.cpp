// The Gated DeltaNet mixer: the input and output projections around the recurrence in kernels/delta_net.h. Its inputs
// are queries Q, keys K, values V, an output gate Z, and two gates A and B, which set the state's decay and update.
// Each rank has a share of the key heads, and the value heads that use them.
#include <array>
#include <cmath>

#include "models/block.h"
#include "models/source.h"

namespace ampflash {
namespace {

// Loads one rank's share of a layer's tensors.
class DeltaNetSource {
 public:
  DeltaNetSource(const LayerSource& source, const DeltaNetLayerSpec& spec) : source_(source), spec_(spec) {}

  // Q, K, V and Z as one matrix.
  [[nodiscard]] Matrix input_projection() const {
    const StoredLinear qkv = linear("in_proj_qkv", whole().channels());
    std::vector<MatrixPart> parts;
    for (const Range channels : own_channels()) parts.push_back({qkv, channels});
    parts.push_back({linear("in_proj_z", whole().value_width()), share_of(whole().value_width(), source_.shard)});
    return stacked(parts, source_.decoder.float_codec);
  }

  // The gates A and B as one matrix of `width` outputs; any after this rank's B are unused padding. The gates are not
  // in the input projection because checkpoints rarely quantize them, so they would force all of it into 16 bits.
  [[nodiscard]] Matrix gate_projection(int width) const {
    const Range heads = own_value_heads();
    return stacked({{linear("in_proj_a", spec_.value_heads), heads},
                    {linear("in_proj_b", spec_.value_heads), {heads.first, width - heads.count}}},
                   Codec::kBf16);
  }

  [[nodiscard]] Matrix output_projection() const {
    return source_.row_parallel(
        {source_.checkpoint, path("out_proj"), source_.decoder.hidden_size, whole().value_width()},
        source_.decoder.float_codec);
  }

  [[nodiscard]] DeltaNetWeights small_weights() const {
    std::vector<float> rates = of_own_heads("A_log");
    for (float& rate : rates) rate = spec_.stores_decay_rates ? rate : -std::exp(rate);
    return {.convolution = source_.loader.array(convolution()),
            .decay_rates = source_.loader.array(rates),
            .decay_biases = source_.loader.array(of_own_heads("dt_bias")),
            .norm = source_.loader.gains(source_.checkpoint, path("norm.weight"), kDeltaHeadDim),
            .epsilon = source_.decoder.norm_epsilon};
  }

 private:
  [[nodiscard]] DeltaNetShape whole() const { return delta_net_share(spec_, 1); }
  [[nodiscard]] Range own_value_heads() const { return share_of(spec_.value_heads, source_.shard); }
  [[nodiscard]] std::string path(const char* name) const {
    return source_.path(concat(source_.names().delta_net, ".", name));
  }
  [[nodiscard]] StoredLinear linear(const char* module, int outputs) const {
    return {source_.checkpoint, path(module), outputs, source_.decoder.hidden_size};
  }
  [[nodiscard]] Matrix stacked(const std::vector<MatrixPart>& parts, Codec codec) const {
    return source_.loader.matrix({parts, Join::kStacked, {0, source_.decoder.hidden_size}, codec});
  }

  // This rank's channels of Q, of K and of V, which a checkpoint stores one after another.
  [[nodiscard]] std::array<Range, 3> own_channels() const {
    const int key_width = spec_.key_heads * kDeltaHeadDim;
    const Range keys = share_of(key_width, source_.shard);
    const Range values = share_of(whole().value_width(), source_.shard);
    return {keys, {key_width + keys.first, keys.count}, {2 * key_width + values.first, values.count}};
  }

  [[nodiscard]] std::vector<float> convolution() const {
    const TensorView stored =
        source_.checkpoint.tensor(path("conv1d.weight"), {whole().channels(), 1, kDeltaTaps}, Content::kWeights);
    std::vector<float> taps;
    for (const Range channels : own_channels()) {
      for (int i = 0; i < channels.count * kDeltaTaps; ++i)
        taps.push_back(stored.number(channels.first + i / kDeltaTaps, i % kDeltaTaps));
    }
    return taps;
  }

  [[nodiscard]] std::vector<float> of_own_heads(const char* name) const {
    const TensorView stored = source_.checkpoint.tensor(path(name), {spec_.value_heads}, Content::kWeights);
    const Range heads = own_value_heads();
    std::vector<float> values(heads.count);
    for (int i = 0; i < heads.count; ++i) values[i] = stored.number(0, heads.first + i);
    return values;
  }

  const LayerSource& source_;
  const DeltaNetLayerSpec& spec_;
};

class DeltaNet final : public Block {
 public:
  DeltaNet(const LayerSource& source, const DeltaNetLayerSpec& spec, int cached_layer)
      : shape_(delta_net_share(spec, source.shard.count)), cached_layer_(cached_layer) {
    const DeltaNetSource tensors(source, spec);
    input_projection_ = tensors.input_projection();
    gate_projection_ = tensors.gate_projection(shape_.gate_width());
    output_projection_ = tensors.output_projection();
    weights_ = tensors.small_weights();

    source.scratch.lease_as_one([&](Arena& arena) { take_buffers(arena, source.scratch); });
  }

  void forward(ResidualStream& stream) const override {
    const Pass& pass = stream.pass();
    const PartialSums input_sums = stream.project_input(inputs_, input_projection_);
    const PartialSums gate_sums = stream.project_input(gates_, gate_projection_);
    pass.backend().delta_net({.out = outputs_,
                              .inputs = inputs_,
                              .gates = gates_,
                              .input_sums = input_sums,
                              .gate_sums = gate_sums,
                              .shape = shape_,
                              .weights = weights_,
                              .cache = pass.cache.recurrent(cached_layer_),
                              .sequences = pass.sequences,
                              .advances = pass.advances,
                              .row_invariant = pass.row_invariant,
                              .ancestors = pass.ancestors,
                              .workspace = workspace_});
    stream.write_branch(outputs_, output_projection_);
  }

  [[nodiscard]] WeightsRead weights_read() const override {
    return {input_projection_, gate_projection_, output_projection_};
  }

  // Verifying drafts does not change the recurrent state's matrix: the drafts are only appended to a log of recent
  // tokens. So that log is the only buffer in which the accepted drafts must be moved to consecutive positions.
  void list_path_commits(const KvCache& cache, std::vector<CachePlane>& planes) const override {
    const RecurrentCache states = cache.recurrent(cached_layer_);
    const int words = shape_.log_width() / 2;
    std::byte* log = states.data != nullptr ? states.data + shape_.matrix_bytes() : nullptr;
    planes.push_back({.data = reinterpret_cast<uint32_t*>(log),
                      .page_stride = states.page_stride / 4,
                      .token_stride = words,
                      .heads = 1,
                      .head_words = words,
                      .table = states.table});
  }

 private:
  void take_buffers(Arena& arena, const Scratch& scratch) {
    inputs_ = arena.take<Bf16>(scratch.split_k_rows() * input_projection_.outputs);
    gates_ = arena.take<Bf16>(scratch.split_k_rows() * shape_.gate_width());
    outputs_ = arena.take<Bf16>(scratch.max_rows() * shape_.value_width());
    const auto rows = static_cast<int>(scratch.max_rows());
    workspace_ = arena.take<std::byte>(delta_net_workspace_bytes(shape_, rows, /*max_prompts=*/rows));
  }

  DeltaNetShape shape_;
  int cached_layer_;
  Matrix input_projection_;
  Matrix gate_projection_;
  Matrix output_projection_;
  DeltaNetWeights weights_;

  Bf16* inputs_ = nullptr;
  Bf16* gates_ = nullptr;
  Bf16* outputs_ = nullptr;
  std::byte* workspace_ = nullptr;
};

}  // namespace

std::unique_ptr<Block> DeltaNetLayerSpec::load_mixer(const LayerSource& source, int cached_layer) const {
  return std::make_unique<DeltaNet>(source, *this, cached_layer);
}

}  // namespace ampflash
