// Matmuls on the GPU. In a round each matmul is short, and memory bandwidth goes unused while its kernel starts and
// ends. So consecutive matmuls, with the norms between them, can be held back and fused into one persistent kernel,
// which prefetches weights across those gaps. The results equal those of separate launches, bit for bit.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cuda/device.h"
#include "kernels/experts.h"

namespace ampflash::cuda {

// The most matmuls in one fused kernel. There are four between two attention calls: output, gate-up, down and QKV.
inline constexpr int kMaxFusedCalls = 4;
// The most rows that the fused kernel takes. With more, the norms run faster as kernels of their own.
inline constexpr int kMaxFusedRows = 32;
// The most split-K partial sums that the fused kernel's RoPE adds up.
inline constexpr int kMaxFusedRopeSums = 4;

struct MatmulCall {
  LinearArgs matmul;
  AddNormArgs norm;  // computes the matmul's input; norm.rows is 0 if no norm is needed
};

// The size of the memory through which a matmul's blocks signal each other and pass partial sums. That memory must
// start zeroed, and only matmuls may write to it. Queue::scratch, in contrast, is shared with other kernels.
size_t linear_workspace_bytes(int multiprocessors);
size_t linear_scratch_bytes(int max_rows, int max_inputs);

// Launches matmuls, norms and RoPE, or holds them back to fuse them. Even a norm that will not be fused is held back
// until the next matmul is known, so that its kernel can prefetch that matmul's weights. Call `flush` before anything
// else uses the stream.
class MatmulQueue {
 public:
  // Without `may_hold_back`, every call is launched at once.
  MatmulQueue(const Queue& queue, bool may_hold_back) : queue_(queue), may_hold_back_(may_hold_back) {}

  // Call it on a thread whose current card is the queue's.
  void set_workspace(std::byte* workspace);
  PartialSums linear(LinearArgs args);
  void add_norm(const AddNormArgs& args);
  void expert_norm(const ExpertNormArgs& args);
  void experts(const ExpertsArgs& args);
  void rope(const RopeArgs& args);
  void flush();
  // Forgets what is held back, after an error.
  void discard();

 private:
  AddNormArgs take_norm();
  void launch_calls(const RopeArgs* rope = nullptr);

  const Queue& queue_;
  bool may_hold_back_;
  std::byte* workspace_ = nullptr;
  std::vector<MatmulCall> calls_;
  std::optional<AddNormArgs> norm_;            // a held-back norm that must run after all of `calls_`
  std::optional<ExpertNormArgs> expert_norm_;  // a held-back norm; while it is set, `calls_` and `norm_` are empty
};

// Launches `calls` and then any `rope`, fused into one kernel if possible. If there is more to launch than one matmul,
// all calls must have the same weight format, arithmetic and row count, with at most kMaxFusedRows rows.
void launch_matmuls(std::span<const MatmulCall> calls, const RopeArgs* rope, std::byte* workspace, const Queue& queue);
// Launches the call's norm, if it has one, as a separate kernel. In decoding, that kernel also prefetches the matmul's
// first weights into L2.
void launch_norm(const MatmulCall& call, const Queue& queue);
// Launches the norm before or after a layer's experts, and prefetches the first weights of the matmul `next`.
void launch_expert_norm(const ExpertNormArgs& args, const LinearArgs& next, const Queue& queue);
// The same, but prefetches the router's weights and the shared expert's first weights.
void launch_expert_norm(const ExpertNormArgs& args, const ExpertsArgs& next, const Queue& queue);
// How many split-K partial sums the matmul writes, given that args.may_leave_partial_sums() holds.
int partial_sum_count(const LinearArgs& args, int multiprocessors);

}  // namespace ampflash::cuda
