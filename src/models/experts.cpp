// The mixture-of-experts feed-forward block: a few routed experts for each token, beside one shared expert.
#include <cmath>

#include "models/block.h"
#include "models/source.h"

namespace ampflash {
namespace {

void check_experts(const ExpertsSpec& spec, const LayerSource& source) {
  const std::string& name = source.checkpoint.source();
  if (source.decoder.traits().expert_names.experts == nullptr)
    throw Error(concat(name, " has experts, which its family does not have"));
  if (spec.experts < 2 || spec.chosen < 1 || spec.chosen > std::min(spec.experts, kMaxChosenExperts) ||
      spec.experts > kMaxExperts) {
    throw Error(concat(name, " chooses ", spec.chosen, " of ", spec.experts, " experts; only up to ", kMaxChosenExperts,
                       " of 2 to ", kMaxExperts, " are supported"));
  }
  if (source.decoder.hidden_size > kMaxExpertHiddenSize) {
    throw Error(concat(name, " has a hidden size of ", source.decoder.hidden_size, "; with experts, only up to ",
                       kMaxExpertHiddenSize, " is supported"));
  }
  if (spec.width < 8 * source.shard.count || spec.width % 8 != 0) {
    throw Error(concat(name, " has experts of width ", spec.width, ", which must be a multiple of 8, and at least 8 ",
                       "times --tensor-parallel-size (", source.shard.count, ")"));
  }
  // Experts and per-layer inputs would both use the single buffer of Scratch::take_for_pass.
  if (source.decoder.layer_input_size > 0)
    throw Error(concat(name, " has both experts and per-layer inputs, which is not supported"));
}

// A rank's slice of an MLP's width, in whole quantization groups where the width allows. For example, two ranks split
// 704 into 384 and 320. An even split into 352 would cut through a group of 128, and would be no faster, since 352
// takes as many matmul tiles as 384.
Range slice_of(int width, Shard shard) {
  int unit = kStripOutputs;
  while (ceil_div(width, unit) < shard.count) unit /= 2;
  const auto start = [&](int rank) {
    return std::min(width, ceil_div(ceil_div(width, unit) * rank, shard.count) * unit);
  };
  return {start(shard.index), start(shard.index + 1) - start(shard.index)};
}

// Loads this rank's slice of the gated MLPs that `modules` name.
GatedMlp load_mlps(const LayerSource& source, const std::vector<std::string>& modules, int width) {
  const int hidden = source.decoder.hidden_size;
  const Range slice = slice_of(width, source.shard);
  std::vector<std::vector<MatrixPart>> gate_up;
  std::vector<std::vector<MatrixPart>> down;
  for (const std::string& module : modules) {
    gate_up.push_back({{source.linear(module + ".gate_proj", width, hidden), slice},
                       {source.linear(module + ".up_proj", width, hidden), slice}});
    down.push_back({{source.linear(module + ".down_proj", hidden, width), {0, hidden}}});
  }
  const Codec codec = source.decoder.float_codec;
  return {.gate_up = source.loader.stack(gate_up, Join::kInterleaved, {0, hidden}, codec),
          .down = source.loader.stack(down, Join::kStacked, slice, codec)};
}

// Loads the tensor `name` (no ".weight" is appended), and multiplies its `size` values by `factor`. Returns null if
// `name` is null.
const float* load_numbers(const LayerSource& source, const char* name, int size, float factor = 1) {
  if (name == nullptr) return nullptr;
  const TensorView stored = source.checkpoint.tensor(source.path(name), {size}, Content::kGains);
  std::vector<float> values(size);
  for (int i = 0; i < size; ++i) values[i] = stored.number(0, i) * factor;
  return source.loader.array(values);
}

// Every rank holds the whole router and chooses the same experts, so ranks exchange nothing but the block's output.
Router load_router(const LayerSource& source, const ExpertsSpec& spec, const ExpertNames& names) {
  const int hidden = source.decoder.hidden_size;
  std::vector<StoredLinear> modules{source.linear(names.router, spec.experts, hidden)};
  if (names.shared_gate != nullptr) modules.push_back(source.linear(names.shared_gate, 1, hidden));
  return {source.loader.bf16_rows(modules), spec.experts, spec.chosen, names.shared_gate != nullptr,
          load_numbers(source, names.expert_scales, spec.experts)};
}

class Experts final : public FeedForward {
 public:
  Experts(const LayerSource& source, const ExpertsSpec& spec) : layer_(source.index) {
    check_experts(spec, source);
    const ExpertNames& names = source.decoder.traits().expert_names;
    const int hidden = source.decoder.hidden_size;
    std::vector<std::string> modules(spec.experts);
    for (int expert = 0; expert < spec.experts; ++expert) modules[expert] = concat(names.experts, ".", expert);
    args_ = {.rows = static_cast<int>(source.scratch.max_rows()),
             .router = load_router(source, spec, names),
             .routed = load_mlps(source, modules, spec.width),
             .shared = load_mlps(source, {names.shared}, source.decoder.intermediate_size),
             .activation = source.decoder.traits().activation};
    args_.counters = source.loader.zeros<uint32_t>(args_.counter_count());
    router_input_.gains = load_numbers(source, names.router_gains, hidden, 1 / std::sqrt(static_cast<float>(hidden)));
    routed_input_.gains = source.norm(names.routed_input_norm, hidden);
    outputs_ = {.routed_stride = int64_t{spec.chosen} * hidden,
                .chosen = spec.chosen,
                .shared_stride = hidden,
                .routed_norm = source.norm(names.routed_output_norm, hidden),
                .shared_norm = source.norm(names.shared_output_norm, hidden)};
    take_buffers(source, names.router_gains != nullptr);
  }

  void forward(ResidualStream& stream) const override {
    stream.also_normalize({router_input_, routed_input_});
    FeedForward::forward(stream);
  }

  [[nodiscard]] WeightsRead weights_read() const override {
    const Router& router = args_.router;
    const WeightsRead expert{args_.routed.gate_up, args_.routed.down};
    WeightsRead read{args_.shared.gate_up, args_.shared.down};
    for (int i = 0; i < router.chosen; ++i) read += expert;
    read.bytes += sizeof(Bf16) * router.scores() * args_.routed.gate_up.inputs;
    read.has_fusable_matrix = false;
    read.expert_bytes = expert.bytes;
    read.experts = router.experts;
    read.chosen_experts = router.chosen;
    return read;
  }

 private:
  void take_buffers(const LayerSource& source, bool has_own_norms) {
    const size_t rows = source.scratch.max_rows();
    const size_t pairs = rows * args_.router.chosen;
    const size_t hidden = source.decoder.hidden_size;
    Scratch::Lease lease = source.scratch.lease();
    outputs_.routed = args_.routed.out = lease.take<Bf16>(pairs * hidden);
    args_.routed.activated = lease.take<Bf16>(pairs * args_.routed.down.inputs);
    args_.workspace = lease.take<std::byte>(args_.workspace_bytes());
    outputs_.shared = args_.shared.out = lease.take<Bf16>(rows * hidden);
    args_.shared.activated = lease.take<Bf16>(rows * args_.shared.down.inputs);
    outputs_.weights = args_.weights = lease.take<ExpertWeights>(rows);
    if (!has_own_norms) return;
    router_input_.normed = lease.take<Bf16>(rows * hidden);
    routed_input_.normed = lease.take<Bf16>(rows * hidden);
    // This buffer cannot be leased, because leases share memory: one micro-batch's sums are still being all-reduced in
    // it when the next block starts on the other micro-batch.
    if (source.shard.count > 1) both_sums_ = source.scratch.take_for_pass<Bf16>(2 * rows * hidden);
  }

  void transform(MicroBatch& batch) const override {
    const Pass& pass = batch.pass();
    const auto input = [&](const NormedCopy& own) { return own.normed != nullptr ? own.normed : batch.normed(); };
    ExpertsArgs args = args_;
    args.rows = batch.rows();
    args.router_x = input(router_input_);
    args.routed.x = input(routed_input_);
    if (pass.row_invariant) {  // a decoding round
      args.used_rows = pass.sequences.row_starts + pass.sequences.count;
      if (pass.distinct_experts != nullptr && layer_ < kCountedLayers) args.distinct = pass.distinct_experts + layer_;
    } else {
      // Only prefill may use int8. In a decoding round, each expert gets so few rows that reading its weights limits
      // the speed, so the round keeps the default, bf16.
      args.arithmetic = pass.shortcuts.matmuls;
    }
    // In a decoding round, setting `shared.x` makes the routed experts' kernels compute the shared expert too. With
    // prefill's many rows, separate dense matmuls are faster.
    const GatedMlp& shared = args_.shared;
    const auto is_plain = [](const Matrix& matrix) { return matrix.ordered_inputs == 0 && matrix.part_count == 0; };
    if (pass.row_invariant && args.rows <= PartialSums::kMostRows && is_plain(shared.gate_up) &&
        is_plain(shared.down)) {
      args.shared.x = batch.normed();
    } else {
      batch.matmul(shared.activated, batch.normed(), shared.gate_up, args.activation);
      batch.matmul(shared.out, shared.activated, shared.down);
    }
    batch.backend().experts(args);
    batch.write_branch(outputs_, both_sums_);
  }

  int layer_;
  ExpertsArgs args_;  // the arguments that are the same in every pass
  NormedCopy router_input_;
  NormedCopy routed_input_;
  ExpertOutputs outputs_;
  Bf16* both_sums_ = nullptr;
};

}  // namespace

std::unique_ptr<Block> ExpertsSpec::load(const LayerSource& source) const {
  return std::make_unique<Experts>(source, *this);
}

}  // namespace ampflash
