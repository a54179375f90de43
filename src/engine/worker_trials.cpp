// What a worker does for the start-up trials. Each call waits for its work.
#include <algorithm>

#include "engine/worker.h"

namespace ampflash {

// Enough to outlast a card's caches and launches. A CPU is slow enough with one.
int Worker::rehearsed_layers() const { return blueprint_.spec.placement.devices[0] == kCpuDevice ? 1 : 6; }

void Worker::embed_any_tokens(int rows) const {
  for (int row = 0; row < rows; ++row) prompt_tokens_.host[0][row] = row % blueprint_.spec.target.vocab_size;
  upload_inputs(0, {});
  const Pass pass = prefill_pass(rows);
  target_->embedding.embed(pass, prompt_tokens_.device);
  target_->decoder.start_stream(pass, blueprint_.spec.target.embedding_scale);
  rank_.backend->synchronize();
}

void Worker::rehearse_products(int rows, Arithmetic arithmetic, bool row_invariant) const {
  Pass pass = prefill_pass(rows);
  pass.row_invariant = row_invariant;
  pass.shortcuts = {arithmetic};
  target_->decoder.rehearse_products(pass, rehearsed_layers());
  rank_.backend->synchronize();
}

// Every position lies on the first page, and what that holds does not matter.
void Worker::rehearse_attention(int rows, int context, const AttentionShortcuts& shortcuts, bool row_invariant) const {
  stage_rows(context, rows);
  std::fill_n(tables_.host[0], blueprint_.layout.table_size(), 0);
  memory_.inputs.upload(*rank_.backend, 0, tables_.device + blueprint_.layout.table_size());
  Pass pass = prefill_pass(rows);
  pass.row_invariant = row_invariant;
  pass.shortcuts = {.attention = shortcuts};
  target_->decoder.rehearse_global_attention(pass);
  rank_.backend->synchronize();
}

void Worker::score(const Step& step, const Shortcuts& shortcuts, bool row_invariant, int first_row,
                   const OnLogprobs& take) {
  std::fill_n(settings_.host[0], kMaxLogitRows, SamplingRow{.top_count = 1});  // as for logprobs
  upload_chunk(step);
  Pass pass = prefill_pass(step.prefill_rows);
  pass.row_invariant = row_invariant;
  pass.shortcuts = shortcuts;
  target_->forward(pass, prompt_tokens_.device, {});
  for (; first_row < pass.rows(); first_row += kMaxLogitRows) {
    const int rows = std::min(kMaxLogitRows, pass.rows() - first_row);
    sample(pass, first_row, rows);
    memory_.outputs.download(*rank_.backend, 0, choices_.device + rows);
    for (int row = 0; row < rows && rank_.shard.index == 0; ++row) {
      std::vector<float> logprobs = target_->head.read_logits(pass, row, rows);
      for (float& logprob : logprobs) logprob -= choices_.host[0][row].log_total;
      take(logprobs);
    }
  }
  rank_.backend->synchronize();
}

}  // namespace ampflash
