#pragma once

#include <utility>

#include "models/pass.h"

namespace ampflash {

// A range of consecutive rows (tokens) of a forward pass. Buffers passed to its methods must start at the range's first
// row. Unless a stride is given, they must have no padding between rows.
class MicroBatch {
 public:
  // `width` is the model's hidden size.
  MicroBatch(const Pass& pass, int width) : MicroBatch(pass, width, 0, pass.rows()) {}
  MicroBatch(const Pass& pass, int width, int first_row, int rows)
      : pass_(pass), width_(width), first_row_(first_row), rows_(rows) {}

  [[nodiscard]] const Pass& pass() const { return pass_; }
  [[nodiscard]] Backend& backend() const { return pass_.backend(); }
  [[nodiscard]] int rows() const { return rows_; }
  // Returns this micro-batch's first row in `buffer`, which holds all rows of the pass, `stride` elements apart.
  template <typename T>
  [[nodiscard]] T* part_of(T* buffer, int64_t stride) const {
    return buffer + first_row_ * stride;
  }
  [[nodiscard]] Bf16* normed() const { return part_of(pass_.activations.normed, width_); }
  [[nodiscard]] Bf16* branch() const { return part_of(pass_.activations.branch, width_); }

  // out = x * transpose(weights). With a gated epilogue, each row of `out` has only weights.outputs / 2 elements.
  void matmul(Bf16* out, const Bf16* x, const Matrix& weights, Epilogue epilogue = Epilogue::kBf16) const;
  // Like `matmul`, but may leave split-K partial sums for the next kernel to add, so `out` needs room for
  // Scratch::split_k_rows() rows. An `x_stride` of 0 means that the rows of `x` are packed.
  [[nodiscard]] PartialSums split_k_matmul(Bf16* out, const Bf16* x, const Matrix& weights, int64_t x_stride = 0) const;

  // Runs a sublayer's row-parallel output projection (such as o_proj or down_proj) into branch(), and starts the
  // all-reduce.
  void write_branch(const Bf16* x, const Matrix& weights, int64_t x_stride = 0);
  // Like `write_branch`, for a matrix that every rank holds whole, so that no all-reduce is needed.
  void write_replicated_branch(const Bf16* x, const Matrix& weights);
  // Like `write_branch`, where the branch is the sum of the experts' outputs. With one rank, the next norm kernel adds
  // them up. With several, they are added up here and all-reduced. If the routed and shared experts have separate
  // output norms, their two sums are all-reduced side by side in `both_sums`, of shape [pass rows][2 * hidden size].
  void write_branch(const ExpertOutputs& outputs, Bf16* both_sums);

  // Makes later kernels wait for the all-reduce that `write_branch` started. Returns the layout of any split-K partial
  // sums that branch() still holds.
  PartialSums finish_branch();
  // Returns and clears the experts' outputs that the next norm kernel must add up, instead of reading branch(). The
  // result's pointers are null if the last block left none.
  ExpertOutputs take_expert_outputs() { return std::exchange(expert_outputs_, {}); }

  // Makes write_branch() write finished sums, for callers whose next kernel cannot add up split-K partial sums.
  void forbid_partial_sums() { may_leave_partial_sums_ = false; }

 private:
  [[nodiscard]] LinearArgs matmul_args(Bf16* out, const Bf16* x, const Matrix& weights, int64_t x_stride) const;
  void all_reduce(Bf16* data, int width);
  [[nodiscard]] int lane() const { return first_row_ == 0 ? 0 : 1; }

  const Pass& pass_;
  int width_;
  int first_row_;
  int rows_;
  bool may_leave_partial_sums_ = true;
  bool is_reducing_ = false;
  PartialSums branch_sums_;
  ExpertOutputs expert_outputs_;
};

}  // namespace ampflash
