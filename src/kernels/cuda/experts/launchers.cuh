// The launchers of the grouped matmul's kernels, which are compiled apart.
#pragma once

#include "kernels/cuda/experts/router.cuh"

namespace ampflash::cuda {

using RoundRouter = RouterBlock<1, ExpertBatch::kRoundRows>;

// The work of one launch. Blocks start in this order, and any part may have none.
struct RoundWork {
  enum Part : uint8_t { kShared, kRouted, kRoutedAfter };

  Routing routing;
  int router_blocks = 0;
  std::array<GroupedMatmul, 3> matmuls;  // by Part; kRoutedAfter multiplies the output of kRouted
};

// For batches of up to ExpertBatch::kRoundRows rows, in bf16.
void launch_round(const RoundWork& work, const Queue& queue);
void launch_bf16(const GroupedMatmul& matmul, const Queue& queue);
// For int4 weights.
void launch_fp16(const GroupedMatmul& matmul, const Queue& queue);
// For int4 and ggml's types. `matmul.x` holds `x_rows` rows in bf16, which are first quantized into `quantized`.
void launch_int8(GroupedMatmul matmul, int x_rows, std::byte* quantized, const Queue& queue);

}  // namespace ampflash::cuda
