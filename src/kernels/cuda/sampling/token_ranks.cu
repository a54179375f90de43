// Computes a given token's rank in each row, by counting the logits that are at least as high. One block takes a row.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/reduce.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) rank_kernel(const __grid_constant__ RankArgs args) {
  const auto row = static_cast<int>(blockIdx.x);
  const TokenRange tokens = args.own_tokens();
  const float* logits = args.sampled.logit(row, tokens.first);
  const float picked = args.picked_logit(row);
  int count = 0;
#pragma unroll 8
  for (auto index = static_cast<int>(threadIdx.x); index < tokens.end - tokens.first; index += kThreads)
    count += logits[index] >= picked ? 1 : 0;
  count = block_reduce(count, Sum{}, 0);
  if (threadIdx.x == 0) args.own(row).count = count;
}

}  // namespace

void rank_tokens(const RankArgs& args, const Queue& queue) {
  launch(rank_kernel, dim3(args.sampled.rows), kThreads, queue, args);
}

}  // namespace ampflash::cuda
