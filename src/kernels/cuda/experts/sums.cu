// The residual add and norms before and after a layer's experts, and the weighted sum of the experts' outputs. A block
// holds one row in registers.
#include "kernels/cuda/experts/batch.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/first_tiles.cuh"
#include "kernels/cuda/linear/matmul_queue.h"
#include "kernels/cuda/norm_slice.cuh"
#include "kernels/cuda/operations.h"

namespace ampflash::cuda {
namespace {

constexpr int kMostThreads = kMaxExpertHiddenSize / kSliceColumns;

using Values = NormSlice::Values;

int threads_for(int width) { return round_up(width / kSliceColumns, kWarpSize); }

__device__ int own_column() { return static_cast<int>(threadIdx.x) * kSliceColumns; }

// One thread's columns of a row's two sums. `routed` is the weighted sum of the routed experts' outputs. `shared` has
// one term: the shared expert's output times its weight. Both are zero past the row's end.
struct RowSums {
  __device__ __forceinline__ RowSums(const ExpertOutputs& outputs, int width) {
    const int64_t row = blockIdx.x;
    if (own_column() >= width) return;
    Words terms[kMaxChosenExperts] = {};
#pragma unroll
    for (int i = 0; i < kMaxChosenExperts; ++i) {
      if (i < outputs.chosen)
        terms[i] = load_as<Words>(outputs.routed + row * outputs.routed_stride + i * width + own_column());
    }
    const auto last = load_as<Words>(outputs.shared + row * outputs.shared_stride + own_column());
    const ExpertWeights weights =
        outputs.weights != nullptr ? outputs.weights[row] : ExpertWeights{{1, 1, 1, 1, 1, 1, 1, 1}, 1};
#pragma unroll
    for (int i = 0; i < kMaxChosenExperts; ++i) add(routed, terms[i], weights.routed[i]);
    add(shared, last, weights.shared);
  }

  [[nodiscard]] __device__ __forceinline__ Values added() const {
    Values sums;
#pragma unroll
    for (int i = 0; i < kSliceColumns; ++i) sums.at[i] = routed.at[i] + shared.at[i];
    return sums;
  }

  Values routed{};
  Values shared{};

 private:
  using Words = Pack<uint32_t, kSliceColumns / 2>;

  __device__ __forceinline__ static void add(Values& sum, const Words& term, float weight) {
#pragma unroll
    for (int i = 0; i < kSliceColumns / 2; ++i) {
      const float2 pair = widen_pair(weight != 0 ? term.at[i] : 0);
      sum.at[2 * i] = fmaf(weight, pair.x, sum.at[2 * i]);
      sum.at[2 * i + 1] = fmaf(weight, pair.y, sum.at[2 * i + 1]);
    }
  }
};

__device__ __forceinline__ float warp_squares(const Values& values) {
  float squares = 0;
#pragma unroll
  for (const float value : values.at) squares = fmaf(value, value, squares);
  return warp_reduce(squares, Sum{});
}

__global__ void __launch_bounds__(kMostThreads) sum_experts_kernel(const __grid_constant__ SumExpertsArgs args) {
  if (own_column() >= args.width) return;
  const RowSums sums(args.outputs, args.width);
  const int64_t row = blockIdx.x;
  if (args.outputs.routed_norm == nullptr) {
    store_bf16(args.out + row * args.width + own_column(), sums.added());
  } else {
    store_bf16(args.out + 2 * row * args.width + own_column(), sums.routed);
    store_bf16(args.out + (2 * row + 1) * args.width + own_column(), sums.shared);
  }
}

// Returns this thread's columns of the branch, the term that is added to the residual: the routed sum plus the shared
// sum. If the model has a norm for each sum, those are applied first.
__device__ __forceinline__ Values branch_of(const ExpertOutputs& outputs, const NormSlice& slice, int width) {
  __shared__ float4 of_warp[kMostThreads / kWarpSize];
  const Values routed_gains = slice.load_gains(outputs.routed_norm);
  const Values shared_gains = slice.load_gains(outputs.shared_norm);
  RowSums sums(outputs, width);
  if (outputs.routed_norm != nullptr) {
    const float4 squares = block_sums({warp_squares(sums.routed), warp_squares(sums.shared), 0, 0}, of_warp);
    const float routed_factor = slice.factor_of(squares.x);
    const float shared_factor = slice.factor_of(squares.y);
#pragma unroll
    for (int i = 0; i < kSliceColumns; ++i) {
      sums.routed.at[i] *= routed_factor * routed_gains.at[i];
      sums.shared.at[i] *= shared_factor * shared_gains.at[i];
    }
  }
  return sums.added();
}

// The weights that the kernel after the norm reads first. Extra blocks of the norm's kernel prefetch them into L2.
struct NextReads {
  static constexpr int kRouterBlocks = 16;
  static constexpr int kSharedSteps = 4;

  Matrix weights;   // the shared expert's gate and up if `router` is set, and otherwise a dense matmul's
  WorkSplit split;  // for a dense matmul
  const Bf16* router = nullptr;
  int router_bytes = 0;

  [[nodiscard]] int blocks(int threads) const {
    return router != nullptr ? kRouterBlocks + weights.strips() : ceil_div(split.shares * kPanelThreads, threads);
  }

  __device__ __forceinline__ void prefetch(int block) const {
    const auto threads = static_cast<int>(blockDim.x);
    const int thread = block * threads + static_cast<int>(threadIdx.x);
    if (router == nullptr) {
      prefetch_first_tiles(weights, split, thread / kPanelThreads, thread % kPanelThreads);
    } else if (block < kRouterBlocks) {
      prefetch_bytes(router, router_bytes, thread, kRouterBlocks * threads);
    } else {
      prefetch_bytes(weights.tile(block - kRouterBlocks, 0),
                     min(kSharedSteps, weights.steps()) * weights.format.tile_bytes(), static_cast<int>(threadIdx.x),
                     threads);
    }
  }
};

// As in add_norm.cu, memory latency dominates, so all loads are issued first.
template <bool kSumsExperts>
__global__ void __launch_bounds__(kMostThreads)
    expert_norm_kernel(const __grid_constant__ ExpertNormArgs args, const __grid_constant__ NextReads next) {
  __shared__ float4 of_warp[kMostThreads / kWarpSize];
  const auto row = static_cast<int>(blockIdx.x);
  if (row >= args.norm.rows) {
    next.prefetch(row - args.norm.rows);
    return;
  }
  NormSlice slice(args.norm, own_column());
  const Values branch_gains = slice.load_gains(args.norm.branch_norm);
  const Values next_gains = slice.load_gains(args.norm.next_norm);
  const Values copy_gains[] = {slice.load_gains(args.copies[0].gains), slice.load_gains(args.copies[1].gains)};
  if constexpr (kSumsExperts) {
    slice.load_residual(row);
    slice.set_branch(branch_of(args.outputs, slice, args.norm.width));
  } else {
    slice.load<PartialSums::kMost>(row);
  }
  slice.store(row, block_sums(slice.warp_dots(branch_gains), of_warp), next_gains);
  if (args.copies[0].normed == nullptr) return;
  slice.store_copy(args.copies[0].normed, copy_gains[0]);
  slice.store_copy(args.copies[1].normed, copy_gains[1]);
}

void launch_before(const ExpertNormArgs& args, const NextReads& next, const Queue& queue) {
  const int threads = threads_for(args.norm.width);
  launch(args.outputs.routed != nullptr ? expert_norm_kernel<true> : expert_norm_kernel<false>,
         dim3(args.norm.rows + next.blocks(threads)), threads, queue, args, next);
}

}  // namespace

void sum_experts(const SumExpertsArgs& args, const Queue& queue) {
  launch(sum_experts_kernel, dim3(args.rows), threads_for(args.width), queue, args);
}

void expert_norm(const ExpertNormArgs& args, const Queue& queue) { launch_before(args, {}, queue); }

void launch_expert_norm(const ExpertNormArgs& args, const LinearArgs& next, const Queue& queue) {
  const auto [weights, split] = first_reads_of(next, queue);
  launch_before(args, {weights, split}, queue);
}

void launch_expert_norm(const ExpertNormArgs& args, const ExpertsArgs& next, const Queue& queue) {
  launch_before(args, {next.shared.gate_up, {}, next.router.weights, 2 * next.router.scores() * args.norm.width},
                queue);
}

}  // namespace ampflash::cuda
