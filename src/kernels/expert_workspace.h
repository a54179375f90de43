// What the GPU kernels of one `experts` operation pass to each other in ExpertsArgs::workspace.
#pragma once

#include <algorithm>
#include <array>

#include "kernels/experts.h"

namespace ampflash {

// How many rows one thread block of the router scores.
inline constexpr int kRouterRows = 16;

// Pairs that have the same expert, as many as one thread block multiplies. An expert with more has several batches.
struct ExpertBatch {
  static constexpr int kMostRows = 32;
  static constexpr int kRoundRows = 16;  // the most in a round, whose kernel then needs fewer registers

  int32_t expert;
  int32_t rows;              // 0 if the batch is not used
  int32_t activated_strips;  // how many blocks have finished its gate and up matmul, if `down` shares their launch
  std::array<int32_t, kMostRows> pairs;
};

struct alignas(kMaxChosenExperts) ChosenExperts {
  std::array<uint8_t, kMaxChosenExperts> at;
};

// In int8 arithmetic, a row's activations are stored tile by tile. Each tile's int8 values are followed by this, with
// an entry for each quantization group.
struct alignas(16) Int8Groups {
  std::array<float, 4> scales;
  std::array<uint32_t, 4> sums;  // for ggml's types that have minimums
};

struct ExpertWorkspace {
  // With a null `args.workspace`, only `bytes` is of use.
  explicit ExpertWorkspace(const ExpertsArgs& args);

  size_t bytes = 0;
  bool is_round;  // whether the call has a decoding round's size and arithmetic
  int score_stride;
  int most_batches;  // however the rows are routed
  float* scores;
  ChosenExperts* chosen;
  ExpertBatch* batches;
  std::byte* inputs;  // a matmul's activations, if they must first be quantized or put in act-order
};

}  // namespace ampflash
