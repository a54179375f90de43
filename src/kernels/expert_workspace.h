// What the GPU kernels of one `experts` operation pass to each other in ExpertsArgs::workspace.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/experts.h"

namespace ampflash {

// How many rows one thread block of the router scores.
inline constexpr int kRouterRows = 16;

// The (row, expert) pairs of one expert that a thread block multiplies together; kernels/experts.h numbers the pairs.
// An expert with more pairs than fit in a batch gets several batches.
struct ExpertBatch {
  static constexpr int kMostRows = 32;
  static constexpr int kRoundRows = 16;  // a smaller limit for decoding rounds, whose kernel then needs fewer registers

  int32_t expert;
  int32_t rows;  // 0 if the batch is not used
  // How many thread blocks have finished this batch's gate and up matmul. When the down matmul runs in the same launch,
  // its blocks wait for this count to be complete.
  int32_t activated_strips;
  std::array<int32_t, kMostRows> pairs;
};

struct alignas(kMaxChosenExperts) ChosenExperts {
  std::array<uint8_t, kMaxChosenExperts> at;
};

// In int8 arithmetic, a row of quantized activations is stored in runs, one for each weight tile along K. Each run is
// followed by this struct, which has an entry for each quantization group in the run.
struct alignas(16) Int8Groups {
  std::array<float, 4> scales;
  std::array<uint32_t, 4> sums;  // of each group's activations, needed only for ggml's types that have minimums
};

struct ExpertWorkspace {
  // Lays the buffers out in `args.workspace`. If that is null, so are the pointers, but `bytes` is still valid.
  explicit ExpertWorkspace(const ExpertsArgs& args);

  size_t bytes = 0;
  bool is_round;  // as in a decoding round: at most PartialSums::kMostRows rows, in bf16 arithmetic
  int score_stride;
  int most_batches;  // the most batches that any routing of the rows can need
  float* scores;
  ChosenExperts* chosen;
  ExpertBatch* batches;
  std::byte* inputs;  // a matmul's activations, if they must first be quantized or put in act-order
};

}  // namespace ampflash
