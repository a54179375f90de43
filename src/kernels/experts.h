// The operations of a mixture-of-experts (MoE) block. A router chooses a few experts for each row. Each expert is a
// gated MLP, and so is a shared expert that every row passes. The block's output is a weighted sum of theirs.
//
// A "pair" is one row with one of its chosen experts. Row r's i-th pair has the index r * chosen + i.
#pragma once

#include <array>

#include "kernels/operations.h"

namespace ampflash {

inline constexpr int kMaxExperts = 256;
inline constexpr int kMaxChosenExperts = 8;
inline constexpr int kMaxExpertHiddenSize = 4096;

// Chooses the experts with the highest scores. Their weights are the softmax of those scores, times `scales`.
struct Router {
  const Bf16* weights = nullptr;  // [scores()][hidden size], not tiled
  int experts = 0;
  int chosen = 0;
  bool gates_shared = false;      // one more score follows the experts', and its sigmoid weighs the shared expert
  const float* scales = nullptr;  // [experts], or null

  [[nodiscard]] AMPFLASH_HOST_DEVICE int scores() const { return experts + (gates_shared ? 1 : 0); }
};

// out = down(activation(gate(x)) * up(x)). No buffer has padding between its rows.
struct GatedMlp {
  const Bf16* x = nullptr;
  Matrix gate_up;  // with the outputs of gate and up interleaved
  Matrix down;
  Bf16* activated = nullptr;
  Bf16* out = nullptr;
};

// The matrices of a layer's experts have one shape and format, and follow each other in memory, as do their act-orders.
inline Matrix matrix_of_expert(Matrix first, int expert) {
  first.tiles += expert * first.bytes();
  first.order += int64_t{expert} * first.ordered_inputs;
  return first;
}

// The weight of each expert's output in one row's sum. An output with the weight 0 may hold any bytes.
struct ExpertWeights {
  std::array<float, kMaxChosenExperts> routed;
  float shared;
};

// Routes the rows and runs their experts. Each row's results are independent of the other rows.
struct ExpertsArgs {
  int rows = 0;
  // If not null, only this many rows are routed. A draft tree may leave the others unused, holding stale bytes.
  const int32_t* used_rows = nullptr;
  Router router;
  const Bf16* router_x = nullptr;
  // The matrices are the first expert's. `x` has one row for each row; `activated` and `out` have one for each pair.
  GatedMlp routed;
  // Skipped if its `x` is null. Only for a round: up to PartialSums::kMostRows rows in bf16 arithmetic, and matrices
  // with neither an act-order nor parts.
  GatedMlp shared;
  Epilogue activation = Epilogue::kGatedSilu;
  Arithmetic arithmetic = Arithmetic::kBf16;
  ExpertWeights* weights = nullptr;  // [rows]; an output
  int32_t* distinct = nullptr;       // if not null, receives the number of distinct experts that the rows chose
  std::byte* workspace = nullptr;    // of workspace_bytes()
  uint32_t* counters = nullptr;      // counter_count() zeros, which the operation leaves as zeros

  // Both hold for any number of rows up to `rows`.
  [[nodiscard]] size_t workspace_bytes() const;
  [[nodiscard]] size_t counter_count() const;
  // The arithmetic that `matrix`, one of the routed experts' two, really uses.
  [[nodiscard]] Arithmetic arithmetic_of(const Matrix& matrix) const;
};

// The experts' outputs, to be summed. Each row has two sums: that of its routed experts, and the shared expert's.
struct ExpertOutputs {
  const Bf16* routed = nullptr;  // a row's `chosen` outputs are consecutive
  int64_t routed_stride = 0;
  int chosen = 0;
  const Bf16* shared = nullptr;
  int64_t shared_stride = 0;
  const ExpertWeights* weights = nullptr;  // null: all are 1
  // RMSNorm weights for each of the two sums, both given or both null. Only expert_norm applies them.
  const float* routed_norm = nullptr;
  const float* shared_norm = nullptr;
};

// Writes each row's two sums for an all-reduce: added, or side by side if each has a norm to come.
struct SumExpertsArgs {
  Bf16* out = nullptr;
  ExpertOutputs outputs;
  int rows = 0;
  int width = 0;
};

struct NormedCopy {
  Bf16* normed = nullptr;
  const float* gains = nullptr;
};

// The fused residual add and norms, before or after a layer's experts.
struct ExpertNormArgs {
  AddNormArgs norm;
  // Unless `outputs.routed` is null, routed_norm(routed sum) + shared_norm(shared sum) replaces `norm.branch`.
  ExpertOutputs outputs;
  // Both or neither: the new residual's norm with other weights, which Gemma's router and routed experts read.
  std::array<NormedCopy, 2> copies;
};

}  // namespace ampflash
