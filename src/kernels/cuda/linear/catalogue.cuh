// The GEMM kernels that are compiled for a weight format, and the choice among them by arithmetic and row count.
#pragma once

#include "kernels/cuda/linear/launchers.cuh"

namespace ampflash::cuda {

// How many blocks of StageT::kRows rows of int8 activations fit in the scratch buffer.
template <typename StageT>
int quantized_row_blocks(const LinearArgs& args, const Queue& queue) {
  const auto blocks = static_cast<int>(queue.scratch.size() / (size_t{kInt8RowsBytes<StageT>} * args.weights.steps()));
  if (blocks == 0) throw Error(concat("the workspace was not planned for matmuls of ", args.weights.inputs, " inputs"));
  return blocks;
}

// Launches one matmul. If it multiplies in int8, a separate kernel first quantizes the activations into the scratch
// buffer. If not all rows fit there, both kernels are launched several times.
template <typename StageT>
void launch_single(const LinearArgs& args, const Launch& where) {
  constexpr bool kPerToken = StageT::kArithmetic == Arithmetic::kInt8PerToken;
  Queue queue = where.queue;
  const PerTokenScales scales = kPerToken ? take_per_token_scales(args, queue) : PerTokenScales{};
  const int row_blocks = ceil_div(args.rows, StageT::kRows);
  const int most_blocks = StageT::kInt8Rows ? quantized_row_blocks<StageT>(args, queue) : row_blocks;
  const int rows_at_once = ceil_div(row_blocks, ceil_div(row_blocks, most_blocks)) * StageT::kRows;
  for (int row = 0; row < args.rows; row += rows_at_once) {
    const LinearArgs part = rows_of(args, row, rows_at_once);
    if constexpr (kPerToken) {
      const int strips = row == 0 ? args.weights.strips() : 0;
      launch(per_token_rows_kernel<StageT>, dim3(strips + part.rows), kPerTokenThreads, queue, part,
             queue.scratch.data(), scales, strips);
    } else if constexpr (StageT::kInt8Rows) {
      launch(int8_rows_kernel<StageT>,
             dim3(ceil_div(args.weights.inputs, 2 * kWarpInputs), ceil_div(part.rows, kTileRows)),
             kTileRows * kWarpSize, queue, part, queue.scratch.data());
    }
    WorkSplit split = split_of(part, StageT::kRows, queue.multiprocessors);
    split.most_sharers = std::max(split.most_sharers, where.partial_sums);
    // If all rows fit in one tile, each weight is read only once. Marking the weights as read-once stops them from
    // evicting the activations from L2.
    if (row_blocks == 1) queue.streamed = {args.weights.tiles, args.weights.bytes()};
    launch<StageT::kCount * StageT::kBytes>(linear_kernel<StageT>, dim3(split.blocks * StageT::kResident),
                                            StageT::kThreads, queue, part, split, where.slots, queue.scratch.data(),
                                            scales);
  }
}

// Whether the fused kernel's grid has enough threads to normalize and quantize a whole row of each matmul's input at
// once, with kSliceColumns inputs for each thread. If not, the calls cannot be fused.
inline bool fused_grid_covers(std::span<const MatmulCall> calls, int multiprocessors) {
  return std::ranges::all_of(calls, [&](const MatmulCall& call) {
    return call.matmul.weights.inputs <= multiprocessors * kPanelThreads * kSliceColumns;
  });
}

template <typename StageT>
void launch_fused(std::span<const MatmulCall> calls, const Launch& where) {
  static_assert(StageT::kResident == 1, "grid barriers need all blocks to be resident, and one always fits on an SM");
  Queue queue = where.queue;
  queue.cooperative = true;
  FusedArgs fused{.count = static_cast<int>(calls.size()),
                  .quantized = queue.scratch.data(),
                  .signals = where.signals,
                  .slots = where.slots,
                  .rope = where.rope != nullptr ? *where.rope : RopeArgs{}};
  for (int index = 0; index < fused.count; ++index) {
    const LinearArgs& args = calls[index].matmul;
    if (StageT::kInt8Rows) quantized_row_blocks<StageT>(args, queue);  // throws if the scratch buffer is too small
    fused.calls[index] = calls[index];
    fused.splits[index] = split_of(args, StageT::kRows, queue.multiprocessors);
    fused.splits[index].blocks = queue.multiprocessors;
    // A launch can mark only one range of memory as read-once for L2, so mark the largest weights.
    if (args.weights.bytes() > queue.streamed.size()) queue.streamed = {args.weights.tiles, args.weights.bytes()};
  }
  launch<StageT::kCount * StageT::kBytes>(fused_kernel<StageT>, dim3(queue.multiprocessors), StageT::kThreads, queue,
                                          fused);
}

// Launches `calls` as one fused kernel if possible, and otherwise one by one. The fused kernel is compiled only for
// int4 weights and blocks of 16 or kMaxFusedRows rows, the usual sizes of a decoding round.
template <typename StageT>
void launch_calls(std::span<const MatmulCall> calls, const Launch& where) {
  if constexpr (StageT::kCodec == Codec::kInt4 && (StageT::kRows == 16 || StageT::kRows == kMaxFusedRows)) {
    if ((calls.size() > 1 || calls[0].norm.rows > 0 || where.rope != nullptr) &&
        fused_grid_covers(calls, where.queue.multiprocessors))
      return launch_fused<typename StageT::Fused>(calls, where);
  }
  for (const MatmulCall& call : calls) {
    launch_norm(call, where.queue);
    launch_single<StageT>(call.matmul, where);
  }
  launch_rope(where);
}

// Divides a matmul's rows among launches, and calls `launch` with each one's arguments. With `args.row_invariant`, a
// launch has at most `most_in_round` rows. Thread blocks take `tall` rows each. If the last block would have at most
// kMaxShortRows rows, those rows go to the next launch, so that they are not padded to `tall`.
template <typename LaunchPart>
void for_each_launch(const LinearArgs& args, int most_in_round, int tall, const LaunchPart& launch) {
  for (int row = 0; row < args.rows;) {
    LinearArgs part = rows_of(args, row, args.row_invariant ? most_in_round : args.rows);
    if (part.rows > tall && part.rows % tall <= kMaxShortRows) part.rows -= part.rows % tall;
    launch(part);
    row += part.rows;
  }
}

template <Codec kCodec, int kGroupSize, bool kMayHaveZeros, Arithmetic kArithmetic = Arithmetic::kBf16>
struct Kernels {
  template <int kRows>
  using StageOf = Stage<kCodec, kGroupSize, kMayHaveZeros, kArithmetic, kRows>;

  // The most rows that one thread block multiplies. fp16 accumulation needs more registers, and quantization groups of
  // 32 need more shared memory for their scales, so both get fewer rows.
  static constexpr int kTall = kArithmetic == Arithmetic::kFp16                       ? 96
                               : kArithmetic == Arithmetic::kBf16 && kGroupSize == 32 ? 112
                                                                                      : kTallRows;
  // Only int4 has a 48-row kernel. 8-bit and 16-bit weights take so long to read that padding to 64 rows costs little.
  static constexpr int kMiddle = kCodec == Codec::kInt4 ? 48 : kMaxShortRows;
  static constexpr int kRowStep = kArithmetic == Arithmetic::kInt8 ? 2 * kTileRows : kTileRows;
  // The most rows that one launch takes in decoding, where a row's result must not depend on the batch size. The kernel
  // for kTall rows may be used only if it rounds exactly like those for up to kMaxShortRows.
  static constexpr int kMostInRound =
      StageOf<kTall>::kRescalesTotal == StageOf<kMaxShortRows>::kRescalesTotal ? kTall : kMaxShortRows;
  // Each kernel takes seconds to compile, so only the commonest weight format has one for 96 rows.
  static constexpr int kNextTallest = kGroupSize == 128 && !kMayHaveZeros ? 96 : kTall;

  static auto few_rows_launcher(int rows) {
    return rows <= 8    ? launch_calls<StageOf<kRowStep>>
           : rows <= 16 ? launch_calls<StageOf<16>>
           : rows <= 24 ? launch_calls<StageOf<round_up(24, kRowStep)>>
                        : launch_calls<StageOf<kMaxFusedRows>>;
  }

  static auto single_launcher(const LinearArgs& args) {
    return args.rows <= kMiddle         ? launch_single<StageOf<kMiddle>>
           : args.rows <= kMaxShortRows ? launch_single<StageOf<kMaxShortRows>>
           : args.rows <= kNextTallest  ? launch_single<StageOf<kNextTallest>>
                                        : launch_single<StageOf<kTall>>;
  }

  static void launch(std::span<const MatmulCall> calls, const Launch& where) {
    const LinearArgs& args = calls[0].matmul;
    if (args.rows <= kMaxFusedRows) return few_rows_launcher(args.rows)(calls, where);
    for_each_launch(args, kMostInRound, kTall, [&](const LinearArgs& part) {
      part.rows <= kMaxFusedRows ? few_rows_launcher(part.rows)(std::array{MatmulCall{part}}, where)
                                 : single_launcher(part)(part, where);
    });
  }
};

template <int kGroupSize, bool kMayHaveZeros>
void launch_int4(std::span<const MatmulCall> calls, const Launch& where) {
  switch (calls[0].matmul.arithmetic) {
    case Arithmetic::kBf16:
      return Kernels<Codec::kInt4, kGroupSize, kMayHaveZeros>::launch(calls, where);
    case Arithmetic::kFp16:
      return Kernels<Codec::kInt4, kGroupSize, kMayHaveZeros, Arithmetic::kFp16>::launch(calls, where);
    case Arithmetic::kInt8:
      return Kernels<Codec::kInt4, kGroupSize, kMayHaveZeros, Arithmetic::kInt8>::launch(calls, where);
    case Arithmetic::kInt8PerToken:
      return launch_single<Stage<Codec::kInt4, kGroupSize, kMayHaveZeros, Arithmetic::kInt8PerToken, kTallRows>>(
          calls[0].matmul, where);
  }
}

template <Codec kCodec, int kGroupSize, bool kMayHaveZeros>
void launch_wide(std::span<const MatmulCall> calls, const Launch& where) {
  Kernels<kCodec, kGroupSize, kMayHaveZeros>::launch(calls, where);
}

}  // namespace ampflash::cuda
