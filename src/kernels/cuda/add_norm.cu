// The fused residual add and RMSNorms (AddNormArgs). A block holds one row in registers. With few rows, memory latency
// dominates, so the loads are issued first, and a single block reduction serves both norms.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/first_tiles.cuh"
#include "kernels/cuda/norm_slice.cuh"
#include "kernels/cuda/operations.h"

namespace ampflash::cuda {
namespace {

template <int kPartialSums>
__global__ void __launch_bounds__(kMaxHiddenSize / kSliceColumns)
    add_norm_kernel(const __grid_constant__ AddNormArgs args, const __grid_constant__ Matrix next_weights,
                    const __grid_constant__ WorkSplit next_split) {
  __shared__ float4 of_warp[kWarpSize];
  const auto row = static_cast<int>(blockIdx.x);
  if (row >= args.rows) {
    const auto thread = static_cast<int>((row - args.rows) * blockDim.x + threadIdx.x);
    prefetch_first_tiles(next_weights, next_split, thread / kPanelThreads, thread % kPanelThreads);
    return;
  }
  NormSlice slice(args, static_cast<int>(threadIdx.x) * kSliceColumns);
  const NormSlice::Values branch_gains = slice.load_gains(args.branch_norm);
  slice.load<kPartialSums>(row);
  // Keeps the compiler from moving the load of next_gains above slice.load(), where it would need extra registers.
  __syncwarp();
  const NormSlice::Values next_gains = slice.load_gains(args.next_norm);
  slice.store(row, block_sums(slice.warp_dots(branch_gains), of_warp), next_gains);
}

}  // namespace

void add_norm(const AddNormArgs& args, const Matrix& next_weights, const WorkSplit& next_split, const Queue& queue) {
  const int threads = round_up(args.width / kSliceColumns, kWarpSize);
  launch(args.partial_sums.count == 1 ? add_norm_kernel<1> : add_norm_kernel<PartialSums::kMost>,
         dim3(args.rows + ceil_div(next_split.shares * kPanelThreads, threads)), threads, queue, args, next_weights,
         next_split);
}

void add_norm(const AddNormArgs& args, const Queue& queue) { add_norm(args, Matrix{}, WorkSplit{}, queue); }

}  // namespace ampflash::cuda
