#pragma once

#include <array>
#include <cstdint>

#include "scheduler/expert_spread.h"

namespace ampflash {

// The row counts at which autotuning times the matmuls. The scheduler chooses a round's size from among them.
inline constexpr std::array kTimedRows{1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128};

// How much the drafter computes in one round.
struct DraftWork {
  int rows = 0;  // tokens in the drafter's average forward pass; 0 if it does not run
  int passes = 1;
};

// The work of a model's attention layers in one forward pass, per token of context that they attend to.
struct AttentionWork {
  // Summed over the global layers: the bytes of KV cache read, and the multiplications for each query token.
  double global_bytes = 0;
  double global_multiplications = 0;
  // The bytes of KV cache read, summed over the sliding-window layers, and the longest of their windows in tokens.
  double window_bytes = 0;
  int window = 0;
};

// A cost model for one round of speculative decoding, used to choose how many draft tokens to verify. Byte counts are
// for one rank. Until autotuning fills in the fields, all rounds cost the same.
struct RoundCosts {
  // Matmul time per byte of weights, for each row count in kTimedRows.
  std::array<double, kTimedRows.size()> seconds_per_byte{};
  double weights_per_byte = 0;
  // The bytes of weights that one forward pass reads.
  double target_bytes = 0;
  double drafter_bytes = 0;
  double state_bytes = 0;  // one sequence's recurrent state; a round reads it once for each sequence
  AttentionWork target_attention{};
  AttentionWork drafter_attention{};
  double rare_token_bytes = 0;  // added to `drafter_bytes` when the drafter's LM head does not skip rare tokens

  // For a model with experts: how much longer a forward pass takes if every layer reads one more expert. The byte
  // counts above include only the experts that one row reads.
  double seconds_per_target_expert = 0;
  double seconds_per_drafter_expert = 0;
  ExpertSpread expert_spread{};
  // Seconds per forward pass that the bytes read do not account for, such as kernel launches and all-reduces. Measured
  // only for a model with experts, where a pass reads so few bytes that this overhead is a large part of a round.
  double target_overhead = 0;
  double drafter_overhead = 0;

  [[nodiscard]] bool has_experts() const { return seconds_per_target_expert > 0; }

  // The estimated time of a round that verifies `rows` tokens. `context` is the sum of the sequences' lengths in
  // tokens.
  [[nodiscard]] double seconds(int sequences, int rows, DraftWork draft, int64_t context) const;
};

}  // namespace ampflash
