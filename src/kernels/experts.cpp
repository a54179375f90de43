#include "kernels/expert_workspace.h"

namespace ampflash {
namespace {

size_t input_bytes(const Matrix& matrix, size_t rows, size_t pairs) {
  if (matrix.ordered_inputs > 0) return pairs * matrix.ordered_inputs * sizeof(Bf16);
  const bool may_use_int8 = matrix.format.codec == Codec::kInt4 || matrix.format.codec == Codec::kGgml;
  return may_use_int8 ? rows * matrix.steps() * (matrix.format.tile_inputs() + sizeof(Int8Groups)) : 0;
}

}  // namespace

ExpertWorkspace::ExpertWorkspace(const ExpertsArgs& args)
    : is_round(args.rows <= PartialSums::kMostRows && args.arithmetic == Arithmetic::kBf16),
      score_stride(round_up(args.router.scores(), 8)) {
  const auto take = [&]<typename T>(T*& buffer, size_t count) {
    buffer = args.workspace != nullptr ? reinterpret_cast<T*>(args.workspace + bytes) : nullptr;
    bytes += round_up(count * sizeof(T), size_t{256});
  };
  const int pairs = args.rows * args.router.chosen;
  const int used = std::min(pairs, args.router.experts);
  // The most batches that any routing can need, if a batch holds up to `size` (row, expert) pairs of one expert. Each
  // of `used` experts starts a batch with its first pair, and every `size` of the remaining pairs can start one more.
  // With at most `size` rows no expert needs a second batch, as it has at most one pair for each row.
  const auto batches_of = [&](int size) { return used + (args.rows > size ? (pairs - used) / size : 0); };
  most_batches = batches_of(is_round ? ExpertBatch::kRoundRows : ExpertBatch::kMostRows);
  take(scores, size_t{1} * args.rows * score_stride);
  take(chosen, args.rows);
  take(batches, batches_of(ExpertBatch::kRoundRows));
  take(inputs,
       std::max(input_bytes(args.routed.gate_up, args.rows, pairs), input_bytes(args.routed.down, pairs, pairs)));
}

size_t ExpertsArgs::workspace_bytes() const { return ExpertWorkspace(*this).bytes; }

size_t ExpertsArgs::counter_count() const { return 1 + ceil_div(rows, kRouterRows); }

// `row_invariant` is set only so that effective_arithmetic() returns kInt8 in place of kInt8PerToken. The latter
// requantizes the weights in every matmul, which does not pay for the few rows that one expert multiplies at a time.
Arithmetic ExpertsArgs::arithmetic_of(const Matrix& matrix) const {
  return LinearArgs{.weights = matrix, .row_invariant = true, .arithmetic = arithmetic}.effective_arithmetic();
}

}  // namespace ampflash
