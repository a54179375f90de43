// Runs parts of a model, so that autotuning can time them or check their accuracy. Each function does one rank's share,
// and returns when the device has finished.
#pragma once

#include <functional>
#include <span>

#include "runtime/model_runner.h"

namespace ampflash {

// The precision to run with, and whether to use decoding's batch-invariant kernels (`for_rounds`) or prefill's.
struct PassMode {
  Shortcuts shortcuts;
  bool for_rounds = false;
  bool reads_stored_embeddings = false;  // read embeddings from the checkpoint, not the quantized table
};

// Fills the matmuls' input buffer with realistic values, by embedding and normalizing arbitrary tokens. Timing on zeros
// would be too optimistic: a card draws less power on zeros, and so runs at higher clocks.
void embed_any_tokens(ModelRunner& runner, int rows);
void run_feed_forward(ModelRunner& runner, std::span<const Layer> layers, int rows, const PassMode& mode);
void run_head(ModelRunner& runner, int rows);

// Clear the page tables before calling replay_layers or run_full_attention, so that every KV cache page maps to block
// 0. That block's contents are arbitrary, which does not affect the timing.
//
// Replays a CUDA graph of all layers, with decoding's kernels. A recurrent layer cannot run without a real sequence's
// state, so in a model that has any, only the feed-forward blocks run.
void replay_layers(ModelRunner& runner, int rows, Arithmetic arithmetic, bool fuses_matmuls);
// Runs the attention kernels of the global layers, for one sequence with `context` cached tokens and `rows` new ones.
void run_full_attention(ModelRunner& runner, int rows, int context, const PassMode& mode);

struct ScoredRow {
  std::span<const float> logits;  // after the soft cap
  float log_total;
  TokenId sampled;
  std::span<const Bf16> hidden_state;  // the LM head's input
};
using OnRow = std::function<void(const ScoredRow&)>;

// Runs a prefill step. On rank 0, calls `take` for each row from `first_row` on. The i-th of those rows is sampled with
// the i-th sequence's seed, so use ScoredRow::sampled only if every sequence has one row and `first_row` is 0.
void score_rows(ModelRunner& runner, const Step& step, const PassMode& mode, int first_row, const OnRow& take);
// Runs only the LM head, on at most kMaxLogitRows hidden states. With `as_stored`, it uses the checkpoint's unquantized
// weights, which are uploaded piece by piece because the card has no room for them.
void score_head(ModelRunner& runner, std::span<const Bf16> hidden_states, bool as_stored, const OnRow& take);

}  // namespace ampflash
