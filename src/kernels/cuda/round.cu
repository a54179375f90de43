#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sampling/selection.cuh"
#include "kernels/tree_grower.h"

namespace ampflash::cuda {
namespace {

constexpr int kMovingThreads = 1024;
constexpr int kGrowingThreads = kMaxLogitRows;  // one thread for each token that a round can verify

struct ThreadBlock {
  template <typename Task>
  __device__ void each(int count, const Task& task) const {
    for (int index = static_cast<int>(threadIdx.x); index < count; index += kGrowingThreads) task(index);
    __syncthreads();
  }

  // The first index with the highest score, or -1 if no score is >= 0. Every warp computes it for itself, which is
  // faster than a broadcast between warps.
  template <typename Score>
  __device__ int best(int count, const Score& score_of) const {
    uint32_t highest = 0;  // the best score as ordered_bits(), or 0 if no score so far is >= 0
    int first = count;
    for (int index = static_cast<int>(threadIdx.x) % kWarpSize; index < count; index += kWarpSize) {
      const float score = score_of(index);
      const uint32_t bits = score >= 0 ? ordered_bits(score) : 0;
      first = bits > highest ? index : first;
      highest = max(highest, bits);
    }
    const uint32_t of_all = __reduce_max_sync(kAllLanes, highest);
    first = __reduce_min_sync(kAllLanes, highest == of_all ? first : count);
    __syncthreads();  // all warps must read the scores before any are updated
    return first < count ? first : -1;
  }
};

__global__ void open_blocks_kernel(const __grid_constant__ BlockArgs args) {
  open_block(args, static_cast<int>(threadIdx.x));
}

__global__ void __launch_bounds__(kGrowingThreads) grow_trees_kernel(const __grid_constant__ TreeArgs args) {
  __shared__ TreeGrower grower;
  grower.grow(args, ThreadBlock{});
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
  launch(grow_trees_kernel, dim3(1), kGrowingThreads, queue, args);
}

void accept(const AcceptArgs& args, const Queue& queue) {
  launch(accept_kernel, dim3(1), args.start.sequences, queue, args);
}

void keep_paths(const KeepPathArgs& args, const Queue& queue) {
  launch(keep_paths_kernel, dim3(args.plane_count, args.sequences.count), kMovingThreads, queue, args);
}

}  // namespace ampflash::cuda
