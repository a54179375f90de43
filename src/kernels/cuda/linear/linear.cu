// The matrix product for every codec and row count: a block streams its piece of the weights through a ring of stages.
#include <algorithm>

#include "kernels/activations.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/work_split.cuh"
#include "kernels/cuda/operations.h"

namespace ampflash::cuda {
namespace {

__device__ __forceinline__ void store_outputs(const LinearArgs& args, int row, int output, float4 sums) {
  const int64_t first = row * args.out_stride;
  if (args.epilogue == Epilogue::kFloat) {
    store_as(static_cast<float*>(args.out) + first + output, sums);
  } else if (args.epilogue == Epilogue::kBf16) {
    store_as(static_cast<Bf16*>(args.out) + first + output,
             uint2{narrow_pair(sums.x, sums.y), narrow_pair(sums.z, sums.w)});
  } else {
    store_as(static_cast<Bf16*>(args.out) + first + output / 2,
             narrow_pair(gated(args.epilogue, sums.x, sums.y), gated(args.epilogue, sums.z, sums.w)));
  }
}

template <int kRowTiles>
__device__ __forceinline__ void store_job(const LinearArgs& args, const TileSums (&sums)[kRowTiles], Job job,
                                          Lane lane) {
  const int output = job.strip * kStripOutputs + 4 * lane.column;
  if (output >= args.weights.outputs) return;
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const int row = (job.row_block * kRowTiles + i / 2) * kTileRows + 2 * lane.quarter + i % 2;
    if (row < args.rows) store_outputs(args, row, output, sums[i / 2].of_row(i % 2));
  }
}

// Runs ahead of the arithmetic by all stages but one, straight across the ends of jobs.
template <typename StageT>
class Prefetcher {
 public:
  __device__ Prefetcher(const LinearArgs& args, const WorkSplit& split, int begin, int end)
      : remaining_(end - begin), job_(begin / split.steps), step_(begin % split.steps) {
    enter_job(args, split);
  }

  __device__ __forceinline__ void fill(uint32_t stage, const LinearArgs& args, const WorkSplit& split) {
    if (remaining_-- > 0) {
      const int tile_bytes = format_of(args).tile_bytes();
      StageT::copy_weights(stage, tile_, tile_bytes);
      StageT::copy_rows(stage, args, first_row_, step_);
      tile_ += tile_bytes;
      if (++step_ == split.steps && remaining_ > 0) {
        step_ = 0;
        ++job_;
        enter_job(args, split);
      }
    }
    commit_copies();
  }

 private:
  __device__ static MatrixFormat format_of(const LinearArgs& args) {
    return {StageT::kCodec, StageT::kGroupSize, args.weights.format.has_zeros};
  }

  __device__ void enter_job(const LinearArgs& args, const WorkSplit& split) {
    const Job job = split.job(job_);
    tile_ = args.weights.tiles + (int64_t{job.strip} * split.steps + step_) * format_of(args).tile_bytes();
    first_row_ = job.row_block * StageT::kRows;
  }

  int remaining_;
  int job_;
  int step_;
  int first_row_ = 0;
  const std::byte* tile_ = nullptr;
};

template <typename StageT>
__global__ void __launch_bounds__(kLinearThreads, 1)
    linear_kernel(LinearArgs args, WorkSplit split, SharedSums shared) {
  extern __shared__ uint4 ring_chunks[];
  const auto* ring = reinterpret_cast<const std::byte*>(ring_chunks);
  const Lane lane;
  int step = split.first_step(static_cast<int>(blockIdx.x));
  const int end = split.first_step(static_cast<int>(blockIdx.x) + 1);

  Prefetcher<StageT> prefetcher(args, split, step, end);
  int free_stage = 0;
#pragma unroll 1
  for (; free_stage < (StageT::kCount - 1) * StageT::kBytes; free_stage += StageT::kBytes) {
    prefetcher.fill(shared_address(ring) + free_stage, args, split);
  }

  for (int job = step / split.steps; step < end; ++job) {
    const int job_end = min(end, (job + 1) * split.steps);
    const bool whole = job_end - step == split.steps;
    TileSums sums[StageT::kRowTiles] = {};
#pragma unroll 1
    for (; step < job_end; ++step) {
      wait_copies<StageT::kCount - 2>();
      __syncthreads();  // the next stage has arrived, and every warp has left the one before it
      prefetcher.fill(shared_address(ring) + free_stage, args, split);
      free_stage = free_stage == (StageT::kCount - 1) * StageT::kBytes ? 0 : free_stage + StageT::kBytes;
      multiply_stage<StageT>(sums, ring + free_stage, args.weights.format, lane);
    }
    if (whole || shared.add_up(sums, split, job)) store_job(args, sums, split.job(job), lane);
  }
}

template <typename StageT>
void launch_stage(const LinearArgs& args, std::byte* workspace, const Queue& queue) {
  constexpr int kFewestSteps = 2;  // a shorter piece costs more to add up than to compute
  WorkSplit split{args.weights.strips(), ceil_div(args.rows, StageT::kRows), args.weights.steps()};
  // Many rows are bound by arithmetic. Whole jobs then keep the blocks in step, so that they share what they read.
  const int jobs = split.strips * split.row_blocks;
  split.blocks = split.row_blocks > 1 && jobs > queue.multiprocessors
                     ? jobs
                     : std::clamp(split.total_steps() / kFewestSteps, 1, queue.multiprocessors);
  const SharedSums shared{reinterpret_cast<int*>(workspace),
                          reinterpret_cast<float4*>(workspace + SharedSums::arrival_bytes(queue.multiprocessors))};
  launch<StageT::kCount * StageT::kBytes>(linear_kernel<StageT>, dim3(split.blocks), kLinearThreads, queue, args, split,
                                          shared);
}

// The row counts up to this share one order of summation.
constexpr int kInvariantRows = 64;

template <Codec kCodec, int kGroupSize>
void launch_format(const LinearArgs& args, std::byte* workspace, const Queue& queue) {
  // Two stages of 128 rows leave no room for the scales of the smallest groups.
  constexpr int kMostRowTiles = kGroupSize == 32 ? 12 : kMaxRowTiles;
  const auto launcher = args.rows <= 8                ? launch_stage<Stage<kCodec, kGroupSize, 1>>
                        : args.rows <= 16             ? launch_stage<Stage<kCodec, kGroupSize, 2>>
                        : args.rows <= 24             ? launch_stage<Stage<kCodec, kGroupSize, 3>>
                        : args.rows <= 32             ? launch_stage<Stage<kCodec, kGroupSize, 4>>
                        : args.rows <= kInvariantRows ? launch_stage<Stage<kCodec, kGroupSize, 8>>
                                                      : launch_stage<Stage<kCodec, kGroupSize, kMostRowTiles>>;
  launcher(args, workspace, queue);
}

}  // namespace

size_t linear_workspace_bytes(int multiprocessors) { return SharedSums::bytes(multiprocessors); }

void linear(const LinearArgs& args, std::byte* workspace, const Queue& queue) {
  const MatrixFormat& format = args.weights.format;
  const auto launcher = format.codec == Codec::kBf16 ? launch_format<Codec::kBf16, 0>
                        : format.group_size == 128   ? launch_format<Codec::kInt4, 128>
                        : format.group_size == 64    ? launch_format<Codec::kInt4, 64>
                                                     : launch_format<Codec::kInt4, 32>;
  const int rows_at_once = args.row_invariant ? kInvariantRows : args.rows;
  const int64_t out_row_bytes = args.out_stride * (args.epilogue == Epilogue::kFloat ? 4 : 2);
  for (int first = 0; first < args.rows; first += rows_at_once) {
    LinearArgs part = args;
    part.out = static_cast<std::byte*>(args.out) + first * out_row_bytes;
    part.x += first * args.x_stride;
    part.rows = std::min(rows_at_once, args.rows - first);
    launcher(part, workspace, queue);
  }
}

}  // namespace ampflash::cuda
