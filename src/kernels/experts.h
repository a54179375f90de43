// The operations of a mixture-of-experts (MoE) block. A router chooses a few experts for each row, and every row also
// goes through one shared expert. Each expert is a gated MLP. A row's output is a weighted sum of its experts' outputs.
//
// A "pair" is one row with one of its chosen experts. Row r's i-th pair has the index r * chosen + i.
#pragma once

#include <array>

#include "kernels/operations.h"

namespace ampflash {

inline constexpr int kMaxExperts = 256;
inline constexpr int kMaxChosenExperts = 8;
inline constexpr int kMaxExpertHiddenSize = 4096;

// Chooses the `chosen` experts with the highest scores for a row. Their outputs are weighted by the softmax of the
// chosen scores, times each expert's entry in `scales`.
struct Router {
  const Bf16* weights = nullptr;  // [scores()][hidden size], not tiled
  int experts = 0;
  int chosen = 0;
  // If true, one more score follows the experts' scores, and the shared expert's output is multiplied by its sigmoid.
  bool gates_shared = false;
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

// Returns an expert's matrix, given expert 0's. All experts' matrices have the same shape and format and are
// consecutive in memory, and so are their act-order permutations (Matrix::order).
inline Matrix matrix_of_expert(Matrix first, int expert) {
  first.tiles += expert * first.bytes();
  first.order += int64_t{expert} * first.ordered_inputs;
  return first;
}

// The weight of each expert's output in one row's sum. An output whose weight is 0 must be skipped rather than
// multiplied, since it may hold any bytes, even NaNs.
struct ExpertWeights {
  std::array<float, kMaxChosenExperts> routed;
  float shared;
};

// Routes the rows and runs their experts. Each row's results are independent of the other rows.
struct ExpertsArgs {
  int rows = 0;
  // If not null, only the first *used_rows rows are routed. A draft tree may not fill all `rows`, and the unused rows
  // then hold stale bytes.
  const int32_t* used_rows = nullptr;
  Router router;
  const Bf16* router_x = nullptr;
  // The routed experts. The matrices are expert 0's: see matrix_of_expert(). `x` has `rows` rows, while `activated` and
  // `out` have one row for each pair.
  GatedMlp routed;
  // The shared expert, which is skipped if its `x` is null. It is supported only for at most PartialSums::kMostRows
  // rows, in bf16 arithmetic, and with matrices that have neither an act-order nor Matrix::parts.
  GatedMlp shared;
  Epilogue activation = Epilogue::kGatedSilu;
  Arithmetic arithmetic = Arithmetic::kBf16;
  ExpertWeights* weights = nullptr;  // [rows]; an output
  int32_t* distinct = nullptr;       // if not null, receives the number of distinct experts that the rows chose
  std::byte* workspace = nullptr;    // of workspace_bytes()
  uint32_t* counters = nullptr;      // counter_count() zeros, which the operation leaves as zeros

  // Both sizes are also enough for any call with fewer than `rows` rows.
  [[nodiscard]] size_t workspace_bytes() const;
  [[nodiscard]] size_t counter_count() const;
  // The arithmetic really used for `matrix` (`routed.gate_up` or `routed.down`), which may not be `arithmetic`.
  [[nodiscard]] Arithmetic arithmetic_of(const Matrix& matrix) const;
};

// The experts' outputs, to be summed. They give each row two sums: the weighted sum of its routed experts' outputs, and
// the shared expert's weighted output.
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

// Writes each row's routed sum plus its shared sum to `out`, for an all-reduce. If `outputs` has norms, it instead
// writes the two sums side by side, as [row][2][width], since each must be normalized by itself after the all-reduce.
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
  // Two more outputs, both given or both null. Each is the RMSNorm of the new residual with its own `gains`. Gemma's
  // router reads one, and its routed experts the other.
  std::array<NormedCopy, 2> copies;
};

}  // namespace ampflash
