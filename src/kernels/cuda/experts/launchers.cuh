// The launchers of the grouped matmul's kernels, which are compiled in separate .cu files.
#pragma once

#include "kernels/cuda/experts/router.cuh"

namespace ampflash::cuda {

using RoundRouter = RouterBlock<1, ExpertBatch::kRoundRows>;

// What one launch of a round's kernel computes. The grid has the router's blocks first, and then those of each of
// `matmuls` in order. Any of these may have no blocks.
struct RoundWork {
  enum Part : uint8_t { kShared, kRouted, kRoutedAfter };

  Routing routing;
  int router_blocks = 0;
  std::array<GroupedMatmul, 3> matmuls;  // indexed by Part; kRoutedAfter (down) reads the output of kRouted (gate_up)
};

// For batches of up to ExpertBatch::kRoundRows rows. It multiplies in bf16.
void launch_round(const RoundWork& work, const Queue& queue);

// Each of these runs one grouped matmul, in the arithmetic that its name gives.
void launch_bf16(const GroupedMatmul& matmul, const Queue& queue);
// Only for int4 weights.
void launch_fp16(const GroupedMatmul& matmul, const Queue& queue);
// For int4 and ggml's types. `matmul.x` holds `x_rows` rows in bf16, which are first quantized into `quantized`.
void launch_int8(GroupedMatmul matmul, int x_rows, std::byte* quantized, const Queue& queue);

}  // namespace ampflash::cuda
