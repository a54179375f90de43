// The matrix product for every codec, arithmetic and row count: a block streams its share of the weights through a
// ring of stages.
#pragma once

#include "kernels/activations.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/int8_product.cuh"
#include "kernels/cuda/linear/prefetcher.cuh"
#include "kernels/cuda/linear/shared_sums.cuh"
#include "kernels/cuda/linear/tile_product.cuh"

namespace ampflash::cuda {

__device__ __forceinline__ void store_outputs(const LinearArgs& args, Epilogue epilogue, int row, int output,
                                              float4 sums) {
  const int64_t first = row * args.out_stride;
  if (epilogue == Epilogue::kFloat) {
    store_as(static_cast<float*>(args.out) + first + output, sums);
  } else if (epilogue == Epilogue::kBf16) {
    store_as(static_cast<Bf16*>(args.out) + first + output,
             uint2{narrow_pair(sums.x, sums.y), narrow_pair(sums.z, sums.w)});
  } else {
    store_as(static_cast<Bf16*>(args.out) + first + output / 2,
             narrow_pair(gated(epilogue, sums.x, sums.y), gated(epilogue, sums.z, sums.w)));
  }
}

template <typename StageT>
__device__ __forceinline__ void store_job(const LinearArgs& args, Epilogue epilogue, const TileSums* sums, Job job) {
  const Lane lane;
  const int output = (job.panel * StageT::kStrips + lane.strip) * kStripOutputs + 4 * lane.column;
  if (output >= args.weights.outputs) return;
#pragma unroll
  for (int i = 0; i < 2 * StageT::kRowTiles; ++i) {
    const int row = job.row_block * StageT::kRows + i / 2 * kTileRows + 2 * lane.quarter + i % 2;
    if (row < args.rows) store_outputs(args, epilogue, row, output, sums[i / 2].of_row(i % 2));
  }
}

// All short blocks of a format share one product, so that a row's bits do not change with the row count.
template <typename StageT>
using ProductOf = std::conditional_t<
    StageT::kArithmetic == Arithmetic::kInt8, Int8Product<StageT>,
    std::conditional_t<StageT::kArithmetic == Arithmetic::kBf16 && (StageT::kTall || StageT::kGroups == 0),
                       RunningProduct<StageT>, FoldedProduct<StageT>>>;

template <typename StageT>
__global__ void __launch_bounds__(StageT::kThreads, StageT::kResident)
    linear_kernel(const __grid_constant__ LinearArgs args, const __grid_constant__ WorkSplit split,
                  SharedSumsMemory memory) {
  const SharedSums<StageT> shared(memory);
  Prefetcher<StageT> stages(args, split);
  Operands<StageT> operands(args.weights.format);
  for (int position = 0;;) {
    const int end = position + stretch_at<StageT::kTall>(split, position).steps;
    if (position == end) break;
    ProductOf<StageT> product;
#pragma unroll 1
    do {
      operands.move_to(stages.wait());
      product.multiply(operands, [&] { stages.refill(); });
      stages.release();
    } while (++position < end);
    product.finish();
    const Stretch done = stretch_at<StageT::kTall>(split, position - 1);
    if (done.first_step > 0) {
      shared.post(product.sums, own_piece(split));
      continue;
    }
    shared.collect(product.sums, own_piece(split) + 1, done.last_piece);
    // With the epilogue known, the stores of a branch form one straight line.
    if (args.epilogue == Epilogue::kFloat) {
      store_job<StageT>(args, Epilogue::kFloat, product.sums, done.job);
    } else if (args.epilogue == Epilogue::kBf16) {
      store_job<StageT>(args, Epilogue::kBf16, product.sums, done.job);
    } else {
      store_job<StageT>(args, args.epilogue, product.sums, done.job);
    }
  }
  wait_copies<0>();
}

template <typename StageT>
void launch_linear(const LinearArgs& args, SharedSumsMemory memory, const Queue& queue) {
  const WorkSplit split(ceil_div(args.weights.strips(), StageT::kStrips), ceil_div(args.rows, StageT::kRows),
                        args.weights.steps(), StageT::kResident * queue.multiprocessors, StageT::kTall);
  launch<StageT::kCount * StageT::kBytes>(linear_kernel<StageT>, dim3(split.blocks), StageT::kThreads, queue, args,
                                          split, memory);
}

}  // namespace ampflash::cuda
