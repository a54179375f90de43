// The parts of a model that autotuning times or scores. Each function runs on one rank, and waits for the device.
#pragma once

#include <functional>
#include <span>

#include "runtime/model_runner.h"

namespace ampflash {

// The precision to run with, and whether to use decoding's batch-invariant kernels (`for_rounds`) or prefill's.
struct PassMode {
  Shortcuts shortcuts;
  bool for_rounds = false;
  bool reads_stored_embeddings = false;  // from the checkpoint, in place of the rounded tables
};

// Fills the matmuls' input buffer with realistic values, by embedding and normalizing arbitrary tokens. Timing on zeros
// would be too optimistic: a card draws less power on zeros, and so runs at higher clocks.
void embed_any_tokens(ModelRunner& runner, int rows);
void run_feed_forward(ModelRunner& runner, std::span<const Layer> layers, int rows, const PassMode& mode);
// Replays a CUDA graph of every layer's feed-forward block, with a norm after each.
void replay_feed_forward(ModelRunner& runner, int rows, Arithmetic arithmetic, bool fuses_matmuls);
// The attention kernels of the layers that see the whole context, for one sequence of `context` positions.
void run_full_attention(ModelRunner& runner, int rows, int context, const PassMode& mode);

struct ScoredRow {
  std::span<const float> logits;  // after the soft cap
  float log_total;
  TokenId sampled;
  std::span<const Bf16> hidden_state;  // the LM head's input
};
using OnRow = std::function<void(const ScoredRow&)>;

// Runs a prefill step. For each row from `first_row` on, rank 0 calls `take`. If every sequence has one row, the tokens
// are sampled with the seeds of their requests.
void score_rows(ModelRunner& runner, const Step& step, const PassMode& mode, int first_row, const OnRow& take);
// Runs the LM head alone, on at most kMaxLogitRows hidden states. With `as_stored`, it streams the checkpoint's own
// weights through an activation buffer, since the memory plan has no room for them.
void score_head(ModelRunner& runner, std::span<const Bf16> hidden_states, bool as_stored, const OnRow& take);

}  // namespace ampflash
