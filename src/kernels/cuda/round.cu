#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sampling/selection.cuh"
#include "kernels/tree_grower.h"

namespace ampflash::cuda {
namespace {

constexpr int kMovingThreads = 1024;

struct Warp {
  template <typename Task>
  __device__ void each(int count, const Task& task) const {
    for (int index = static_cast<int>(threadIdx.x); index < count; index += kWarpSize) task(index);
    __syncwarp();
  }

  template <typename Score>
  __device__ int best(int count, const Score& score_of) const {
    Ranked best = 0;
    each(count, [&](int index) {
      if (const float score = score_of(index); score >= 0) best = max(best, rank(score, index));
    });
    best = warp_reduce(best, Max{});
    return best == 0 ? -1 : token_of(best);
  }
};

__global__ void open_blocks_kernel(const __grid_constant__ BlockArgs args) {
  open_block(args, static_cast<int>(threadIdx.x));
}

__global__ void grow_trees_kernel(const __grid_constant__ TreeArgs args) {
  __shared__ TreeGrower grower;
  grower.grow(args, Warp{});
}

__global__ void accept_kernel(const __grid_constant__ AcceptArgs args) {
  accept_drafts(args, static_cast<int>(threadIdx.x));
}

__global__ void __launch_bounds__(kMovingThreads) keep_paths_kernel(const __grid_constant__ KeepPathArgs args) {
  const CachePlane plane = args.planes[blockIdx.x];
  keep_path(args, plane, static_cast<int>(blockIdx.y), static_cast<int>(threadIdx.x), kMovingThreads);
}

}  // namespace

void open_blocks(const BlockArgs& args, const Queue& queue) {
  launch(open_blocks_kernel, dim3(1), args.start.sequences, queue, args);
}

void grow_trees(const TreeArgs& args, const Queue& queue) {
  launch(grow_trees_kernel, dim3(1), kWarpSize, queue, args);
}

void accept(const AcceptArgs& args, const Queue& queue) {
  launch(accept_kernel, dim3(1), args.start.sequences, queue, args);
}

void keep_paths(const KeepPathArgs& args, const Queue& queue) {
  launch(keep_paths_kernel, dim3(args.plane_count, args.sequences.count), kMovingThreads, queue, args);
}

}  // namespace ampflash::cuda
