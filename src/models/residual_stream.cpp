#include "models/residual_stream.h"

namespace ampflash {
namespace {

// The fewest rows of a micro-batch. Smaller matmuls are so inefficient that overlapping them with an all-reduce does
// not pay.
constexpr int kMinMicroBatch = 128;

std::vector<MicroBatch> split_rows(const Pass& pass, int width) {
  if (pass.row_invariant || pass.rows() < 2 * kMinMicroBatch || !pass.rank.collective->overlaps())
    return {MicroBatch(pass, width)};
  const int half = round_up(pass.rows() / 2, kMinMicroBatch / 2);
  return {MicroBatch(pass, width, 0, half), MicroBatch(pass, width, half, pass.rows() - half)};
}

}  // namespace

ResidualStream::ResidualStream(const Pass& pass, int width, float norm_epsilon)
    : pass_(pass), batches_(split_rows(pass, width)), fused_{.width = width, .epsilon = norm_epsilon} {}

void ResidualStream::start(float embedding_scale) {
  add_branch(nullptr);
  fused_.starts_stream = true;
  fused_.scale = embedding_scale;
}

// `next_norm` is kept from the previous launch, because the fused add-and-norm kernel always needs norm weights. If no
// normalize() call replaces them, the kernel's normed output goes unread.
void ResidualStream::add_branch(const float* gains) {
  fused_ = {.width = fused_.width, .branch_norm = gains, .next_norm = fused_.next_norm, .epsilon = fused_.epsilon};
  has_pending_add_ = true;
}

void ResidualStream::copy_to(Bf16* out, int64_t stride) {
  fused_.tap = out;
  fused_.tap_stride = stride;
}

PartialSums ResidualStream::project_input(Bf16* out, const Matrix& weights) {
  // Only the last micro-batch's `sums` is returned. That suffices: split-K partial sums occur only in decoding, which
  // has one micro-batch.
  PartialSums sums;
  for_each_micro_batch([&](MicroBatch& batch) {
    sums = batch.split_k_matmul(batch.part_of(out, weights.outputs), batch.normed(), weights);
  });
  return sums;
}

void ResidualStream::write_branch(const Bf16* x, const Matrix& weights) {
  for (MicroBatch& batch : batches_) batch.write_branch(batch.part_of(x, weights.inputs), weights);
}

void ResidualStream::prepare_input(MicroBatch& batch) const {
  AddNormArgs args = fused_;
  args.partial_sums = batch.finish_branch();
  const ExpertOutputs experts = batch.take_expert_outputs();
  if (!has_pending_add_) return;
  args.normed = batch.normed();
  args.residual = batch.part_of(pass_.activations.residual, args.width);
  args.branch = batch.branch();
  args.rows = batch.rows();
  if (args.tap != nullptr) args.tap = batch.part_of(args.tap, args.tap_stride);
  if (experts.routed != nullptr || copies_[0].normed != nullptr) {
    batch.backend().expert_norm({args, experts, copies_});
  } else {
    batch.backend().add_norm(args);
  }
}

}  // namespace ampflash
