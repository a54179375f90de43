// The GEMM kernel, one template for every codec, arithmetic and row count. Each block streams its stream-K share of the
// weights through a cp.async pipeline, dequantizes them in registers and multiplies them on the tensor cores.
#pragma once

#include "kernels/activations.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/ggml_matmul.cuh"
#include "kernels/cuda/linear/int8_matmul.cuh"
#include "kernels/cuda/linear/per_token.cuh"
#include "kernels/cuda/linear/prefetcher.cuh"
#include "kernels/cuda/linear/stream_k_fixup.cuh"
#include "kernels/cuda/linear/tile_matmul.cuh"

namespace ampflash::cuda {

// Predicated stores. A branch around each store would stop the compiler from overlapping the arithmetic that feeds
// successive stores.
__device__ __forceinline__ void store_if(bool wanted, std::byte* place, uint32_t word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(static_cast<int>(wanted)),
               "l"(place), "r"(word));
}

__device__ __forceinline__ void store_if(bool wanted, std::byte* place, uint2 words) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(static_cast<int>(wanted)),
      "l"(place), "r"(words.x), "r"(words.y));
}

// Applies the epilogue and stores an output tile. kWords is how many 32-bit words four output channels fill: four in
// fp32, two in bf16, or one with a gated activation, which halves the channels.
template <int kWords, typename StageT>
__device__ __forceinline__ void store_job(const LinearArgs& args, const TileSums* sums, Job job, int partial_sum = 0) {
  constexpr int kElementBytes = kWords == 4 ? 4 : 2;
  const Lane lane;
  const int output = StageT::strip_in(job.panel) * kStripOutputs + 4 * lane.column;
  const int first_row = job.row_block * StageT::kRows + 2 * lane.quarter;
  const int rows = output < args.weights.outputs ? args.rows - first_row : 0;
  const auto stride = static_cast<int>(args.out_stride);
  std::byte* first = static_cast<std::byte*>(args.out) + output * kWords +
                     (partial_sum * args.partial_sum_stride + int64_t{first_row} * stride) * kElementBytes;
#pragma unroll
  for (int i = 0; i < 2 * StageT::kRowTiles; ++i) {
    const int row = i / 2 * kTileRows + i % 2;
    const auto [a, b, c, d] = sums[i / 2].of_row(i % 2);
    std::byte* place = first + int64_t{stride} * (row * kElementBytes);
    if constexpr (kWords == 4) {
      // A vector store needs four consecutive registers. Adding zero makes the compiler copy the sums into such
      // registers; without it, registers spill.
      if (row < rows) store_as(place, float4{a + 0, b + 0, c + 0, d + 0});
    } else if constexpr (kWords == 2) {
      store_if(row < rows, place, uint2{narrow_pair(a, b), narrow_pair(c, d)});
    } else {
      store_if(row < rows, place, narrow_pair(gated(args.epilogue, a, b), gated(args.epilogue, c, d)));
    }
  }
}

// For a GGUF file whose gate and up projections have different types, and so are multiplied in two launches. The first
// left its result in `args.out`, and `sums` holds the second's. Replaces `sums` with activation(gate) * up.
template <typename StageT>
__device__ __forceinline__ void gate_with_out(const LinearArgs& args, TileSums* sums, Job job) {
  const Lane lane;
  const int output = StageT::strip_in(job.panel) * kStripOutputs + 4 * lane.column;
  const int first_row = job.row_block * StageT::kRows + 2 * lane.quarter;
  const int rows = output < args.weights.outputs ? args.rows - first_row : 0;
  const Bf16* first = static_cast<const Bf16*>(args.out) + first_row * args.out_stride + output;
  const bool holds_gate = args.out_holds == OutHolds::kGate;
#pragma unroll
  for (int i = 0; i < 2 * StageT::kRowTiles; ++i) {
    const int row = i / 2 * kTileRows + i % 2;
    if (i % 8 == 0) keep_order();
    const auto held = row < rows ? load_as<Pack<Bf16, 4>>(first + row * args.out_stride) : Pack<Bf16, 4>{};
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      float& own = sums[i / 2].of(column, i % 2);
      const float other = to_float(held.at[column]);
      own = gated(args.epilogue, holds_gate ? other : own, holds_gate ? own : other);
    }
  }
}

// Zeroes split-K partial sums `first` to `end` - 1 of a strip (128 output channels). The kernel that reads the output
// adds the same number of partial sums for every strip, even for one that was split among fewer blocks.
__device__ inline void clear_partial_sums(const LinearArgs& args, int strip, int first, int end) {
  constexpr int kRowThreads = kStripOutputs / 8;
  const int output = strip * kStripOutputs + static_cast<int>(threadIdx.x % kRowThreads) * 8;
#pragma unroll 1
  for (int partial_sum = first; partial_sum < end && output < args.weights.outputs; ++partial_sum) {
#pragma unroll 1
    for (int row = static_cast<int>(threadIdx.x % kStripThreads / kRowThreads); row < args.rows;
         row += kStripThreads / kRowThreads) {
      store_as(static_cast<Bf16*>(args.out) + partial_sum * args.partial_sum_stride + row * args.out_stride + output,
               uint4{});
    }
  }
}

// Returns the object that accumulates one output tile (`job`); its class depends on the arithmetic.
template <typename StageT>
__device__ __forceinline__ auto start_matmul(const PerTokenScales& scales, Job job) {
  if constexpr (StageT::kArithmetic == Arithmetic::kInt8PerToken) {
    return std::conditional_t<HoldsGgml<StageT>, GgmlPerTokenMatmul<StageT>, PerTokenMatmul<StageT>>(scales, job);
  } else if constexpr (HoldsGgml<StageT>) {
    return GgmlMatmul<StageT>();
  } else if constexpr (StageT::kArithmetic == Arithmetic::kInt8) {
    return Int8Matmul<StageT>();
  } else {
    static_assert(StageT::kArithmetic == Arithmetic::kBf16 || StageT::kArithmetic == Arithmetic::kFp16);
    return TileMatmul<StageT>();
  }
}

// When each pipeline stage's shared-memory reads and copies are issued, relative to its mma instructions. A stage is
// multiplied in kReads parts. The numbers were tuned by timing.
template <typename StageT, int kReads>
struct Schedule {
  static constexpr bool kInt8 = StageT::kArithmetic == Arithmetic::kInt8;
  // Whether registers are scarce: the block has many rows, and sums each quantization group in separate accumulators.
  static constexpr bool kCrowded =
      StageT::kRows >= kMaxShortRows && !StageT::kRescalesTotal && StageT::kArithmetic != Arithmetic::kInt8PerToken;
  static constexpr bool kTallSymmetricInt8 = kInt8 && StageT::kTall && !StageT::kMayHaveZeros;
  // How many parts of a stage are prefetched from shared memory into registers ahead of their mma instructions.
  static constexpr int kAhead = [] {
    if (kReads < 4 || (StageT::kFused && StageT::kRows == 16 && !kInt8)) return 1;
    return kCrowded && !kTallSymmetricInt8 ? 2 : std::clamp(kReads / 4, 2, 4);
  }();
  // The cp.async copies that refill the pipeline are issued after this part of a stage, or before the first part if it
  // is -1. Most kernels delay them, because right after the barrier all warps would issue theirs at once and wait for
  // each other. A stage of a single part needs -1, since refill() must precede release().
  static constexpr int kRefillPart = [] {
    if constexpr (HoldsGgml<StageT>) {
      if (StageT::kTall) return StageT::kArithmetic == Arithmetic::kInt8PerToken ? 0 : 6;
      if (StageT::kRows <= 32 && (StageT::kCount == 2 || (!kInt8 && !StageT::kMayAddMinimums))) return -1;
    }
    return kReads == 1 ? -1 : kTallSymmetricInt8 ? 6 : 0;
  }();
  // keep_order() is called once in this many parts of a stage. That limits how far the compiler can move instructions,
  // and so how many registers it uses.
  static constexpr int kWindow = [] {
    if (kCrowded && StageT::kTall && (StageT::kGroupSize == 64 || (HoldsGgml<StageT> && StageT::kRows > 96))) return 2;
    return kInt8 || kCrowded ? 4 : kReads;
  }();
};

// Multiplies the current pipeline stage. The barrier for the next stage comes before the last few mma instructions,
// whose operands are already in registers, so that the tensor cores stay busy across it.
template <typename StageT, typename Matmul, typename Stages>
__device__ __forceinline__ void multiply_stage(Matmul& matmul, Stages& stages, Operands<StageT>& operands) {
  using Order = Schedule<StageT, Matmul::kReads>;
  if constexpr (Order::kRefillPart < 0) stages.refill();
#pragma unroll
  for (int part = 0; part < Matmul::kReads; ++part) {
    const int ahead = part + Order::kAhead;
    if (ahead == Matmul::kReads) {
      stages.release();
      operands.move_to(stages.wait());
    } else if (part > 0 && part % Order::kWindow == 0) {
      keep_order();
    }
    matmul.multiply(operands, part);
    matmul.read(operands, ahead % Matmul::kReads);
    if (part == Order::kRefillPart) stages.refill();
  }
}

// Computes and stores this block's stream-K share of a matmul. Call `stages.start()` first.
template <typename StageT>
__device__ __forceinline__ void multiply_share(Prefetcher<StageT>& stages, const LinearArgs& args,
                                               const WorkSplit& split, float4* slots,
                                               const PerTokenScales& scales = {}) {
  using Order = Schedule<StageT, decltype(start_matmul<StageT>(scales, {}))::kReads>;
  const StreamKFixup<StageT> fixup(slots);
  Operands<StageT> operands(args.weights.format);
  operands.move_to(stages.wait());
  for (int position = 0;;) {
    const Stretch stretch = stretch_at<StageT>(split, position);
    const int end = position + stretch.steps;
    if (position == end) break;
    auto matmul = start_matmul<StageT>(scales, stretch.job);
#pragma unroll
    for (int part = 0; part < Order::kAhead; ++part) matmul.read(operands, part);
#pragma unroll 1
    do {
      stages.enter_next_tile_if_due();
#pragma unroll 1
      do {
        multiply_stage(matmul, stages, operands);
        ++position;
        // `&&` would compile to two branches, and the next stage's shared-memory reads would then be delayed until
        // after the first branch.
      } while ((position < end) & !stages.next_tile_is_due());
    } while (position < end);
    const Stretch done = stretch_at<StageT>(split, position - 1);
    if constexpr (StageT::kArithmetic == Arithmetic::kInt8PerToken) {
      matmul.finish(scales, done.job);
    } else {
      matmul.finish();
    }
    int partial_sum = 0;
    if (StageT::kArithmetic != Arithmetic::kInt8PerToken && args.partial_sum_stride > 0) {
      partial_sum = done.last_share - own_share<StageT>(split);
      if (done.first_step == 0)
        clear_partial_sums(args, StageT::strip_in(done.job.panel), partial_sum + 1, split.most_sharers);
    } else if (done.first_step > 0) {
      fixup.post(matmul.sums, own_share<StageT>(split));
      continue;
    } else {
      fixup.collect(matmul.sums, own_share<StageT>(split) + 1, done.last_share);
    }
    const bool gates_with_out = HoldsGgml<StageT> && args.out_holds != OutHolds::kNothing;
    if constexpr (HoldsGgml<StageT>) {
      if (gates_with_out) gate_with_out<StageT>(args, matmul.sums, done.job);
    }
    if (args.epilogue == Epilogue::kFloat) {
      store_job<4, StageT>(args, matmul.sums, done.job);
    } else if (args.epilogue == Epilogue::kBf16 || gates_with_out) {
      store_job<2, StageT>(args, matmul.sums, done.job, partial_sum);
    } else {
      store_job<1, StageT>(args, matmul.sums, done.job);
    }
  }
  wait_copies<0>();
}

// A single matmul, with no fused norm. For int8 arithmetic, an earlier kernel has put the activations in `quantized`.
template <typename StageT>
__global__ void __launch_bounds__(StageT::kThreads, StageT::kResident)
    linear_kernel(const __grid_constant__ LinearArgs args, const __grid_constant__ WorkSplit split, float4* slots,
                  const std::byte* quantized, const PerTokenScales scales) {
  Prefetcher<StageT> stages(args, split, quantized);
  stages.start();
  multiply_share(stages, args, split, slots, scales);
}

}  // namespace ampflash::cuda
