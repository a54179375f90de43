#include "models/micro_batch.h"

#include <utility>

namespace ampflash {

void MicroBatch::matmul(Bf16* out, const Bf16* x, const Matrix& weights, Epilogue epilogue) const {
  LinearArgs args = matmul_args(out, x, weights, 0);
  args.epilogue = epilogue;
  if (epilogue != Epilogue::kBf16) args.out_stride /= 2;
  backend().linear(args);
}

PartialSums MicroBatch::split_k_matmul(Bf16* out, const Bf16* x, const Matrix& weights, int64_t x_stride) const {
  LinearArgs args = matmul_args(out, x, weights, x_stride);
  args.partial_sum_stride = rows_ * args.out_stride;
  return backend().linear(args);
}

void MicroBatch::write_branch(const Bf16* x, const Matrix& weights, int64_t x_stride) {
  // With one rank, the next norm kernel can add up the split-K partial sums. With several ranks, an all-reduce runs
  // before that kernel, and it needs finished sums.
  const bool leaves_sums = may_leave_partial_sums_ && pass_.rank.shard.count == 1;
  branch_sums_ = leaves_sums ? split_k_matmul(branch(), x, weights, x_stride)
                             : backend().linear(matmul_args(branch(), x, weights, x_stride));
  all_reduce(branch(), width_);
}

void MicroBatch::write_branch(const ExpertOutputs& outputs, Bf16* both_sums) {
  if (pass_.rank.shard.count == 1) {
    expert_outputs_ = outputs;
    return;
  }
  const bool has_norms = outputs.routed_norm != nullptr;
  const int width = has_norms ? 2 * width_ : width_;
  Bf16* sums = has_norms ? part_of(both_sums, width) : branch();
  backend().sum_experts({sums, outputs, rows_, width_});
  all_reduce(sums, width);
  if (has_norms)
    expert_outputs_ = {sums, width, 1, sums + width_, width, nullptr, outputs.routed_norm, outputs.shared_norm};
}

void MicroBatch::all_reduce(Bf16* data, int width) {
  is_reducing_ = rows_ < pass_.rows();
  if (is_reducing_) {
    pass_.rank.collective->start_all_reduce(data, int64_t{rows_} * width, lane());
  } else {
    pass_.rank.collective->all_reduce(data, int64_t{rows_} * width, pass_.row_invariant);
  }
}

void MicroBatch::write_replicated_branch(const Bf16* x, const Matrix& weights) {
  branch_sums_ = split_k_matmul(branch(), x, weights);
}

PartialSums MicroBatch::finish_branch() {
  if (std::exchange(is_reducing_, false)) pass_.rank.collective->finish_all_reduce(lane());
  return std::exchange(branch_sums_, {});
}

LinearArgs MicroBatch::matmul_args(Bf16* out, const Bf16* x, const Matrix& weights, int64_t x_stride) const {
  return {.out = out,
          .out_stride = weights.outputs,
          .x = x,
          .x_stride = x_stride > 0 ? x_stride : weights.inputs,
          .rows = rows_,
          .weights = weights,
          .row_invariant = pass_.row_invariant,
          .arithmetic = pass_.shortcuts.matmuls,
          .may_fuse = pass_.fuses_matmuls};
}

}  // namespace ampflash
