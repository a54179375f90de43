#include "autotune/workloads.h"

#include <algorithm>

namespace ampflash {
namespace {

Pass in_mode(Pass pass, const PassMode& mode) {
  pass.row_invariant = mode.for_rounds;
  pass.shortcuts = mode.shortcuts;
  return pass;
}

// A pass of `rows` new tokens, for one sequence that has `context` tokens in the KV cache.
Pass pass_after(ModelRunner& runner, int context, int rows) {
  const Mirrored<RowSettings>& settings = runner.buffers().rows;
  settings.host(0)->prompt_starts = {0, rows};
  settings.host(0)->lengths[0] = context + rows;
  settings.upload(0, 0, 1);
  return runner.prefill_pass(1, rows, rows);
}

ResidualStream stream_of(const Pass& pass, const Target& target) {
  return {pass, target.spec.decoder.hidden_size, target.spec.decoder.norm_epsilon};
}

// Runs only the layers' feed-forward blocks, each after a residual add and norm. The norm cannot be left out, because
// its kernel also writes the inputs of Gemma's router and routed experts.
void run_blocks(ResidualStream& stream, std::span<const Layer> layers) {
  for (const Layer& layer : layers) {
    stream.add_branch(layer.mixer_norm());
    stream.normalize(layer.mixer_norm());
    layer.feed_forward().forward(stream);
  }
  stream.flush();
}

// Gemma-4's default sampling settings, plus a request for logprobs (`top_count`). Without that request, a quantized LM
// head may compute only the top logits precisely, and a KL divergence needs them all.
constexpr SamplingRow kSampling{.temperature = 1, .top_k = 64, .top_p = 0.95F, .top_count = 1};

SampleArgs full_sampling(const StepBuffers& buffers, int rows) {
  SampleArgs sampling = buffers.sample_args(rows);
  sampling.shortlists = nullptr;
  return sampling;
}

// On rank 0, calls `take` for each row that was just sampled: the `sampling.rows` rows of `pass` from `first_row` on.
void report_rows(ModelRunner& runner, const Pass& pass, int first_row, const SampleArgs& sampling, const OnRow& take) {
  if (pass.rank.shard.index != 0) return;
  const size_t width = runner.target().spec.decoder.hidden_size;
  std::vector<Bf16> states(sampling.rows * width);
  pass.backend().copy(states.data(), pass.activations.normed + first_row * width, states.size() * sizeof(Bf16));
  runner.buffers().download_choices(0, sampling.rows);
  for (int row = 0; row < sampling.rows; ++row) {
    const std::vector<float> logits =
        runner.target().head.read_logits(pass.backend(), sampling.logits, row, sampling.rows);
    const Sampled& choice = runner.buffers().outputs.host(0)->choices[row];
    take({logits, choice.log_total, choice.token, std::span(states).subspan(row * width, width)});
  }
}

}  // namespace

void embed_any_tokens(ModelRunner& runner, int rows) {
  const Target& target = runner.target();
  const Mirrored<TokenId>& tokens = runner.buffers().prompt_tokens;
  for (int row = 0; row < rows; ++row) tokens.host(0)[row] = row % target.spec.vocab_size;
  tokens.upload(0, 0, rows);
  const Pass pass = pass_after(runner, 0, rows);
  target.embedding.embed(pass, tokens.device());
  ResidualStream stream = stream_of(pass, target);
  stream.start(target.spec.embedding_scale);
  stream.normalize(target.decoder.layers().front().mixer_norm());
  stream.flush();
  pass.backend().synchronize();
}

void run_feed_forward(ModelRunner& runner, std::span<const Layer> layers, int rows, const PassMode& mode) {
  const Pass pass = in_mode(runner.prefill_pass(1, rows, rows), mode);
  ResidualStream stream = stream_of(pass, runner.target());
  run_blocks(stream, layers);
  pass.backend().synchronize();
}

// Uses a CUDA graph, as decoding does. Plain launches would leave longer gaps between the unfused kernels, and so
// overstate the gain from fusing.
void replay_layers(ModelRunner& runner, int rows, Arithmetic arithmetic, bool fuses_matmuls) {
  const Target& target = runner.target();
  const std::span<const Layer> layers = target.decoder.layers();
  Pass pass = in_mode(pass_after(runner, 0, rows), {{arithmetic}, true});
  pass.fuses_matmuls = fuses_matmuls;
  pass.backend().replay({.part = fuses_matmuls ? -2 : -1}, [&] {
    if (std::ranges::all_of(layers, &Layer::has_attention)) {
      target.forward(pass, runner.buffers().prompt_tokens.device(), {});
    } else {
      ResidualStream stream = stream_of(pass, target);
      run_blocks(stream, layers);
    }
  });
  pass.backend().synchronize();
}

void run_full_attention(ModelRunner& runner, int rows, int context, const PassMode& mode) {
  const Pass pass = in_mode(pass_after(runner, context, rows), mode);
  for (const Layer& layer : runner.target().decoder.layers()) {
    if (layer.has_attention() && layer.attention().spec().cache_kind() == CacheKind::kFull)
      layer.attention().attend(pass);
  }
  pass.backend().synchronize();
}

void run_head(ModelRunner& runner, int rows) {
  const Pass pass = runner.prefill_pass(1, rows, rows);
  runner.target().head.project_except(pass, {}, runner.buffers().sample_args(rows).logits);
  pass.backend().synchronize();
}

void score_rows(ModelRunner& runner, const Step& step, const PassMode& mode, int first_row, const OnRow& take) {
  StepBuffers& buffers = runner.buffers();
  const Target& target = runner.target();
  auto& settings = buffers.rows.host(0)->sampling;
  settings.fill(kSampling);
  for (size_t index = 0; index < step.entries.size(); ++index) {
    settings[index].seed = step.entries[index].sequence->request().seed;
    settings[index].position = step.entries[index].sequence->computed;
  }
  Pass pass = in_mode(runner.start_prefill(step), mode);
  if (mode.reads_stored_embeddings) pass.stored_tokens = buffers.prompt_tokens.host(0);
  target.forward(pass, buffers.prompt_tokens.device(), {});
  for (; first_row < pass.rows(); first_row += kMaxLogitRows) {
    const SampleArgs sampling = full_sampling(buffers, std::min(kMaxLogitRows, pass.rows() - first_row));
    target.head.sample(pass, first_row, sampling, true);
    report_rows(runner, pass, first_row, sampling, take);
  }
  pass.backend().synchronize();
}

void score_head(ModelRunner& runner, std::span<const Bf16> hidden_states, bool as_stored, const OnRow& take) {
  const Target& target = runner.target();
  const auto rows = static_cast<int>(hidden_states.size() / target.spec.decoder.hidden_size);
  runner.buffers().rows.host(0)->sampling.fill(kSampling);
  runner.buffers().rows.upload(0, 0, 1);
  const Pass pass = runner.prefill_pass(1, rows, rows);
  pass.backend().copy(pass.activations.normed, hidden_states.data(), hidden_states.size_bytes());
  const SampleArgs sampling = full_sampling(runner.buffers(), rows);
  as_stored ? target.head.sample_as_stored(pass, sampling) : target.head.sample(pass, 0, sampling, true);
  report_rows(runner, pass, 0, sampling, take);
  pass.backend().synchronize();
}

}  // namespace ampflash
