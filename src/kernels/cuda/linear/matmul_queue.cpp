#include "kernels/cuda/linear/matmul_queue.h"

#include <tuple>
#include <utility>

#include "kernels/cuda/linear/narrow.h"
#include "kernels/cuda/operations.h"

namespace ampflash::cuda {
namespace {

auto kernel_of(const LinearArgs& args) {
  const MatrixFormat& format = args.weights.format;
  return std::tuple(args.rows, args.arithmetic, format.codec, format.group_size, format.has_zeros);
}

bool makes_input(const AddNormArgs& norm, const LinearArgs& args) {
  return norm.normed == args.x && norm.rows == args.rows && norm.width == args.weights.inputs &&
         norm.width == args.x_stride;
}

// The fused kernel's RoPE is compiled only for head sizes 256 and 512, bf16 and int8 caches, and one position for each
// token (no M-RoPE axes). It pads every sequence to max_rows rows. The last condition limits the padded total, and
// leaves larger batches to the standalone RoPE kernel.
bool can_fuse(const RopeArgs& args) {
  return (args.head_dim == 256 || args.head_dim == 512) &&
         (args.cache.codec == CacheCodec::kHalf || args.cache.codec == CacheCodec::kInt8) &&
         args.positions.axes == nullptr && args.partial_sums.count <= kMaxFusedRopeSums &&
         args.sequences.count * args.sequences.max_rows <= 2 * kMaxFusedRows;
}

}  // namespace

void MatmulQueue::set_workspace(std::byte* workspace) {
  workspace_ = workspace;
  // The fused kernel needs a card that supports cooperative launches and has an SM for each of its blocks.
  may_hold_back_ &= card_attribute(cudaDevAttrCooperativeLaunch) != 0 &&
                    card_attribute(cudaDevAttrMultiProcessorCount) >= queue_.multiprocessors;
}

PartialSums MatmulQueue::linear(LinearArgs args) {
  if (args.rows == 0) return {};
  if (args.weights.part_count > 0 || args.weights.format.codec == Codec::kGgml) args.may_fuse = false;
  args.arithmetic = args.effective_arithmetic();
  if (!args.may_leave_partial_sums()) args.partial_sum_stride = 0;
  if (is_narrow(args)) {
    flush();
    return narrow_linear(args, queue_);
  }
  if (const auto norm = std::exchange(expert_norm_, std::nullopt)) launch_expert_norm(*norm, args, queue_);
  const bool can_join =
      args.may_fuse && may_hold_back_ && args.rows <= kMaxFusedRows && args.weights.ordered_inputs == 0;
  if (!can_join || (norm_ && !makes_input(*norm_, args))) {
    launch_calls();
    launch_norm({args, take_norm()}, queue_);
  }
  if (!calls_.empty() && (calls_.size() == kMaxFusedCalls || kernel_of(calls_[0].matmul) != kernel_of(args)))
    launch_calls();
  calls_.push_back({args, take_norm()});
  if (!can_join) launch_calls();
  if (args.partial_sum_stride == 0) return {};
  return {partial_sum_count(args, queue_.multiprocessors), args.partial_sum_stride};
}

void MatmulQueue::add_norm(const AddNormArgs& args) {
  if (norm_ || expert_norm_) flush();
  norm_ = args;
  if (!may_hold_back_) flush();
}

void MatmulQueue::expert_norm(const ExpertNormArgs& args) {
  flush();
  expert_norm_ = args;
  if (!may_hold_back_) flush();
}

void MatmulQueue::experts(const ExpertsArgs& args) {
  if (args.shared.x != nullptr && (norm_ || expert_norm_)) {
    launch_calls();
    launch_expert_norm(std::exchange(expert_norm_, std::nullopt).value_or(ExpertNormArgs{take_norm()}), args, queue_);
  }
  flush();
  cuda::experts(args, queue_);
}

void MatmulQueue::rope(const RopeArgs& args) {
  if (!calls_.empty() && !norm_ && can_fuse(args)) {
    launch_calls(&args);
  } else {
    flush();
    cuda::rope(args, queue_);
  }
}

void MatmulQueue::flush() {
  launch_calls();
  if (const std::optional<AddNormArgs> norm = std::exchange(norm_, std::nullopt)) cuda::add_norm(*norm, queue_);
  if (const auto norm = std::exchange(expert_norm_, std::nullopt)) cuda::expert_norm(*norm, queue_);
}

void MatmulQueue::discard() {
  calls_.clear();
  norm_.reset();
  expert_norm_.reset();
}

AddNormArgs MatmulQueue::take_norm() { return std::exchange(norm_, std::nullopt).value_or(AddNormArgs{}); }

void MatmulQueue::launch_calls(const RopeArgs* rope) {
  if (!calls_.empty()) launch_matmuls(std::exchange(calls_, {}), rope, workspace_, queue_);
}

}  // namespace ampflash::cuda
