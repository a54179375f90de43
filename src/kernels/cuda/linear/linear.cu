// The host side of the GPU matmul (GEMM): divides the work, and picks the kernels for the weights' format.
#include "kernels/cuda/linear/launchers.cuh"
#include "kernels/cuda/linear/ordered_rows.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/matrix_parts.h"

namespace ampflash::cuda {
namespace {

// The stream-K split of a batch-invariant matmul, which is the same for any number of rows.
WorkSplit round_split_of(const LinearArgs& args, int multiprocessors) {
  return split_of(rows_of(args, 0, 1), kMaxShortRows, multiprocessors);
}

void launch_by_format(std::span<const MatmulCall> calls, const Launch& where) {
  const MatrixFormat& format = calls[0].matmul.weights.format;
  switch (format.codec) {
    case Codec::kInt4:
      // Symmetric groups of 128, the commonest format, have their own kernels: without zero points, one more pipeline
      // stage fits in shared memory.
      (format.group_size == 128  ? (format.has_zeros ? launch_int4<128> : launch_int4<128, false>)
       : format.group_size == 64 ? launch_int4<64>
                                 : launch_int4<32>)(calls, where);
      break;
    case Codec::kInt8:
      (format.group_size == 64 ? launch_wide<Codec::kInt8, 64> : launch_wide<Codec::kInt8, 32, true>)(calls, where);
      break;
    case Codec::kFp8:
      launch_wide<Codec::kFp8, 64>(calls, where);
      break;
    case Codec::kBf16:
      launch_wide<Codec::kBf16, 0>(calls, where);
      break;
    case Codec::kGgml:
      (format.ggml.is_wide() ? launch_ggml<true> : launch_ggml<false>)(calls[0].matmul, where);
      break;
  }
}

// For weights whose input channels are reordered (GPTQ's act-order): permutes the activations to match, into the
// scratch buffer, as many rows at a time as fit, and multiplies from there. Such a matmul cannot use int8 activations,
// which need the same buffer.
void launch_ordered(const LinearArgs& args, const Launch& where) {
  const std::span<std::byte> scratch = where.queue.scratch;
  const int inputs = args.weights.ordered_inputs;
  const auto most_rows = static_cast<int>(std::min<size_t>(scratch.size() / (inputs * sizeof(Bf16)), 4096));
  if (most_rows == 0) throw Error(concat("the workspace was not planned for matmuls of ", inputs, " inputs"));
  const int rows_at_once = most_rows < kTallRows ? most_rows : most_rows / kTallRows * kTallRows;
  auto* ordered = reinterpret_cast<Bf16*>(scratch.data());
  for (int row = 0; row < args.rows; row += rows_at_once) {
    LinearArgs part = rows_of(args, row, rows_at_once);
    launch(ordered_rows_kernel, dim3(ceil_div(inputs, kOrderingThreads), part.rows), kOrderingThreads, where.queue,
           part, ordered);
    part.x = ordered;
    part.x_stride = inputs;
    part.weights = args.weights.without_order();
    launch_by_format(std::array{MatmulCall{part}}, where);
  }
}

void launch_parts(const LinearArgs& args, Launch where) {
  if (args.partial_sum_stride > 0) where.partial_sums = partial_sum_count(args, where.queue.multiprocessors);
  for (const LinearArgs& part : split_by_part(args)) launch_by_format(std::array{MatmulCall{part}}, where);
}

}  // namespace

LinearArgs rows_of(LinearArgs args, int first, int most) {
  args.out = static_cast<std::byte*>(args.out) + first * args.out_stride * (args.epilogue == Epilogue::kFloat ? 4 : 2);
  args.x += first * args.x_stride;
  args.rows = std::min(most, args.rows - first);
  return args;
}

// Divides a matmul among thread blocks (stream-K). A batch-invariant call has a single block of rows, so it is divided
// in the same way for any number of rows.
WorkSplit split_of(const LinearArgs& args, int block_rows, int multiprocessors) {
  const bool has_waves = block_rows > kMaxShortRows && !args.row_invariant;
  const int steps = args.weights.steps();
  // The fewest steps along K to give a thread block. Splitting K more finely would cost more time than it saves.
  const int worthwhile_steps = has_waves ? 4 : 2;
  const int steps_for_partial_sums = args.partial_sum_stride > 0 ? ceil_div(steps - 1, PartialSums::kMost - 1) : 0;
  return {ceil_div(args.weights.strips(), kPanelStrips),
          ceil_div(args.rows, block_rows),
          steps,
          multiprocessors,
          has_waves,
          std::max(worthwhile_steps, steps_for_partial_sums)};
}

std::pair<Matrix, WorkSplit> first_reads_of(const LinearArgs& args, const Queue& queue) {
  if (!args.row_invariant) return {};
  const LinearArgs first = args.weights.part_count > 0 ? split_by_part(args)[0] : args;
  return {first.weights, round_split_of(first, queue.multiprocessors)};
}

void launch_norm(const MatmulCall& call, const Queue& queue) {
  if (call.norm.rows == 0) return;
  const auto [weights, split] = first_reads_of(call.matmul, queue);
  add_norm(call.norm, weights, split, queue);
}

void launch_rope(const Launch& where) {
  if (where.rope != nullptr) rope(*where.rope, where.queue);
}

PerTokenScales take_per_token_scales(const LinearArgs& args, Queue& queue) {
  const size_t rows = round_up(args.rows, kTallRows);
  const size_t bytes = sizeof(float) * (rows + round_up(args.weights.outputs, kPanelStrips * kStripOutputs));
  if (bytes > queue.scratch.size()) throw Error("the workspace was not planned for this matmul");
  auto* first = reinterpret_cast<float*>(queue.scratch.data());
  queue.scratch = queue.scratch.subspan(bytes);
  return {first, first + rows};
}

size_t linear_workspace_bytes(int multiprocessors) {
  using Tallest = StreamKFixup<Stage<Codec::kInt4, 128, false, Arithmetic::kInt8, kTallRows>>;
  return round_up(sizeof(Signals), size_t{1024}) + sizeof(float4) * Tallest::kShareChunks * multiprocessors;
}

// The scratch buffer holds activations quantized to int8. It is sized for quantization groups of 128; smaller groups
// have more scales, so slightly fewer rows fit at a time.
size_t linear_scratch_bytes(int max_rows, int max_inputs) {
  using Usual = Stage<Codec::kInt4, 128, false, Arithmetic::kInt8, kTallRows>;
  constexpr int kMostRowBlocks = 8;  // more would take memory from the KV cache and be no faster
  return size_t{kInt8RowsBytes<Usual>} * std::clamp(ceil_div(max_rows, kTallRows), 2, kMostRowBlocks) *
         ceil_div(max_inputs, Usual::kInputs);
}

int partial_sum_count(const LinearArgs& args, int multiprocessors) {
  if (args.weights.part_count == 0) return round_split_of(args, multiprocessors).most_sharers;
  int most = 1;
  for (const LinearArgs& part : split_by_part(args))
    most = std::max(most, round_split_of(part, multiprocessors).most_sharers);
  return most;
}

void launch_matmuls(std::span<const MatmulCall> calls, const RopeArgs* rope, std::byte* workspace, const Queue& queue) {
  const Launch where{reinterpret_cast<Signals*>(workspace), reinterpret_cast<float4*>(workspace + sizeof(Signals)),
                     queue, rope};
  const LinearArgs& first = calls[0].matmul;
  if (first.weights.part_count > 0) {
    launch_parts(first, where);
  } else if (first.weights.ordered_inputs > 0) {
    launch_ordered(first, where);
  } else {
    launch_by_format(calls, where);
  }
}

}  // namespace ampflash::cuda
