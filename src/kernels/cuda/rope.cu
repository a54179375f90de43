// RMSNorm, RoPE, the Hadamard rotation (if the cache uses one) and the KV-cache write in one kernel. A warp takes one
// head of one row. With few rows, memory latency dominates, so the kernel loads in just two batches: first the
// sequence's row range and length, and then everything else.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/rope_head.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kWarps = 4;

template <int kDims, int kPartialSums>
__global__ void __launch_bounds__(kWarps* kWarpSize) rope_kernel(const __grid_constant__ RopeArgs args) {
  const RopeHead<kDims, kPartialSums> head(args, static_cast<int>(blockIdx.z), static_cast<int>(blockIdx.x),
                                           static_cast<int>(blockIdx.y * kWarps + threadIdx.x / kWarpSize));
  if (!head.exists()) return;
  const auto input = head.load_input();
  const auto constants = head.load_constants();
  __syncwarp();  // stops the compiler from moving the loads down to their uses
  head.template finish<true>(input, constants);
}

template <int kDims>
auto kernel_for(int partial_sums) {
  constexpr int kFew = PartialSums::kMost / 2;
  return partial_sums == 1      ? rope_kernel<kDims, 1>
         : partial_sums <= kFew ? rope_kernel<kDims, kFew>
                                : rope_kernel<kDims, PartialSums::kMost>;
}

}  // namespace

void rope(const RopeArgs& args, const Queue& queue) {
  const auto choose = args.head_dim == 64    ? kernel_for<1>
                      : args.head_dim == 128 ? kernel_for<2>
                      : args.head_dim == 256 ? kernel_for<4>
                                             : kernel_for<8>;
  const dim3 blocks(args.sequences.max_rows, ceil_div(args.heads + 2 * args.kv_heads, kWarps), args.sequences.count);
  launch(choose(args.partial_sums.count), blocks, kWarps * kWarpSize, queue, args);
}

}  // namespace ampflash::cuda
