// The matrix product for every codec and row count: a block streams its piece of the weights through a ring of stages.
#include <algorithm>

#include "kernels/activations.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/prefetcher.cuh"
#include "kernels/cuda/linear/shared_sums.cuh"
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

template <typename StageT>
__global__ void __launch_bounds__(kLinearThreads, kResidentBlocks)
    shared_jobs_kernel(LinearArgs args, WorkSplit split, SharedSums shared) {
  const Lane lane;
  // An owner waits for later pieces. They go to earlier blocks, which have started even if not all blocks fit at once.
  const int piece = split.pieces - 1 - static_cast<int>(blockIdx.x);
  int step = split.first_step(piece);
  const int end = split.first_step(piece + 1);
  Prefetcher<StageT, true> stages(args, split, split.job(step / split.steps), step % split.steps, end - step);
  for (int job = step / split.steps; step < end; ++job) {
    const bool owns_job = step == job * split.steps;
    const int job_end = (job + 1) * split.steps;
    TileSums sums[StageT::kRowTiles] = {};
#pragma unroll 1
    for (; step < min(end, job_end); ++step) {
      multiply_stage<StageT>(sums, stages.next(args, split), args.weights.format, lane);
    }
    if (owns_job) {
      if (job_end > end) shared.collect(sums, piece + 1, split.piece_of(job_end - 1));
      store_job(args, sums, split.job(job), lane);
    } else {
      shared.post(sums, piece);
    }
  }
}

// For prefill, which is bound by arithmetic: a job a block. The blocks that run at the same time form
// a patch of a few row blocks by a few strips, keep in step, and so meet in the L2 cache.
template <typename StageT>
__global__ void __launch_bounds__(kLinearThreads, kResidentBlocks) whole_jobs_kernel(LinearArgs args, WorkSplit split) {
  const Lane lane;
  const Job job{static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.z * gridDim.x + blockIdx.x)};
  if (job.row_block >= split.row_blocks) return;
  Prefetcher<StageT, false> stages(args, split, job, 0, split.steps);
  TileSums sums[StageT::kRowTiles] = {};
#pragma unroll 1
  for (int step = 0; step < split.steps; ++step) {
    multiply_stage<StageT>(sums, stages.next(args, split), args.weights.format, lane);
  }
  store_job(args, sums, job, lane);
}

LinearArgs rows_of(LinearArgs args, int first, int most) {
  args.out = static_cast<std::byte*>(args.out) + first * args.out_stride * (args.epilogue == Epilogue::kFloat ? 4 : 2);
  args.x += first * args.x_stride;
  args.rows = std::min(most, args.rows - first);
  return args;
}

template <typename StageT>
void launch_shared_jobs(const LinearArgs& args, std::byte* workspace, const Queue& queue) {
  constexpr int kFewestSteps = 2;  // a shorter piece costs more to add up than to compute
  WorkSplit split{args.weights.strips(), ceil_div(args.rows, StageT::kRows), args.weights.steps()};
  split.pieces = std::clamp(split.total_steps() / kFewestSteps, 1, kResidentBlocks * queue.multiprocessors);
  launch<StageT::kCount * StageT::kBytes>(shared_jobs_kernel<StageT>, dim3(split.pieces), kLinearThreads, queue, args,
                                          split, SharedSums(workspace));
}

// Takes as many leading rows as leave the card idle for no more than a tenth of the time. Returns their number.
template <typename StageT>
int launch_whole_jobs(const LinearArgs& args, const Queue& queue) {
  constexpr int kPatchRowBlocks = 12;
  WorkSplit split{args.weights.strips(), args.rows / StageT::kRows, args.weights.steps()};
  for (; split.row_blocks > 0; --split.row_blocks) {
    const int jobs = split.strips * split.row_blocks;
    if (10 * jobs < 9 * round_up(jobs, kResidentBlocks * queue.multiprocessors)) continue;
    const int patches = ceil_div(split.row_blocks, kPatchRowBlocks);
    const dim3 blocks(ceil_div(split.row_blocks, patches), split.strips, patches);
    launch<StageT::kCount * StageT::kBytes>(whole_jobs_kernel<StageT>, blocks, kLinearThreads, queue, args, split);
    break;
  }
  return split.row_blocks * StageT::kRows;
}

template <Codec kCodec, int kGroupSize>
void launch_format(const LinearArgs& args, std::byte* workspace, const Queue& queue) {
  // With the scales of the smallest groups, two blocks of 64 rows would not fit one multiprocessor.
  using Tallest = Stage<kCodec, kGroupSize, kGroupSize == 32 ? 6 : kMaxRowTiles>;
  const int rows_at_once = args.row_invariant ? kMaxRowTiles * kTileRows : args.rows;
  for (int row = args.row_invariant ? 0 : launch_whole_jobs<Tallest>(args, queue); row < args.rows;
       row += rows_at_once) {
    const LinearArgs part = rows_of(args, row, rows_at_once);
    const auto launcher = part.rows <= 8    ? launch_shared_jobs<Stage<kCodec, kGroupSize, 1>>
                          : part.rows <= 16 ? launch_shared_jobs<Stage<kCodec, kGroupSize, 2>>
                          : part.rows <= 24 ? launch_shared_jobs<Stage<kCodec, kGroupSize, 3>>
                          : part.rows <= 32 ? launch_shared_jobs<Stage<kCodec, kGroupSize, 4>>
                                            : launch_shared_jobs<Stage<kCodec, kGroupSize, kMaxRowTiles>>;
    launcher(part, workspace, queue);
  }
}

}  // namespace

size_t linear_workspace_bytes(int multiprocessors) { return SharedSums::bytes(kResidentBlocks * multiprocessors); }

size_t linear_scratch_bytes(int /*max_rows*/, int /*max_inputs*/) { return 0; }

void linear(const LinearArgs& args, std::byte* workspace, std::span<std::byte> /*scratch*/, const Queue& queue) {
  const MatrixFormat& format = args.weights.format;
  const auto launcher = format.codec == Codec::kBf16   ? launch_format<Codec::kBf16, 0>
                        : format.codec == Codec::kInt8 ? launch_format<Codec::kInt8, 64>
                        : format.group_size == 128     ? launch_format<Codec::kInt4, 128>
                        : format.group_size == 64      ? launch_format<Codec::kInt4, 64>
                                                       : launch_format<Codec::kInt4, 32>;
  launcher(args, workspace, queue);
}

}  // namespace ampflash::cuda
