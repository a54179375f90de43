// A persistent kernel that fuses up to four matmuls, each preceded by the norm and the quantization of its input, and a
// final RoPE with the KV-cache write. Grid barriers separate these phases. The weights depend on no earlier phase, so
// the next matmul's are prefetched into L2 while a block waits at a barrier.
#pragma once

#include "kernels/cuda/linear/first_tiles.cuh"
#include "kernels/cuda/linear/kernel.cuh"
#include "kernels/cuda/linear/matmul_queue.h"
#include "kernels/cuda/norm_slice.cuh"
#include "kernels/cuda/rope_head.cuh"

namespace ampflash::cuda {

// The memory through which blocks signal each other. Between launches it is all zeros, except for the top bit of
// `barrier`.
struct Signals {
  alignas(kL2LineBytes) uint32_t barrier;
  alignas(kL2LineBytes) float4 norm_dots[kMaxFusedRows][kWarpSize];  // each warp's partial sums for a row's RMSNorms
};

struct FusedArgs {
  MatmulCall calls[kMaxFusedCalls];
  WorkSplit splits[kMaxFusedCalls];
  int count;
  std::byte* quantized;  // the int8 activations
  Signals* signals;
  float4* slots;
  RopeArgs rope;  // head_dim is 0 if there is no RoPE to apply
};

__device__ inline int grid_warps() { return static_cast<int>(blockDim.x / kWarpSize * gridDim.x); }

// The warp's index in the grid. Consecutive indices are in different blocks, so that a small batch still uses every SM.
__device__ inline int grid_warp() { return static_cast<int>(threadIdx.x / kWarpSize * gridDim.x + blockIdx.x); }

// Normalizes and quantizes a matmul's input. Each warp takes a fixed range of kWarpInputs columns, in every
// row_step_-th row.
template <typename StageT>
class InputMaker {
 public:
  // Starts loading the norm's weights. Construct it before waiting for the input, so that the loads overlap the wait.
  __device__ InputMaker(const FusedArgs& fused, int index)
      : fused_(fused),
        call_(fused.calls[index]),
        steps_(fused.splits[index].steps),
        row_warps_(ceil_div(call_.matmul.weights.inputs, kWarpInputs)),
        part_(grid_warp() % row_warps_),
        row_step_(grid_warps() / row_warps_),
        first_row_(grid_warp() / row_warps_ < row_step_ ? grid_warp() / row_warps_ : kMaxFusedRows),
        slice_(call_.norm, input()) {
    if (first_row_ >= call_.norm.rows) return;
    branch_gains_ = slice_.load_gains(call_.norm.branch_norm);
    next_gains_ = slice_.load_gains(call_.norm.next_norm);
  }

  __device__ __forceinline__ void make() {
#pragma unroll 1
    for (int row = first_row_; row < call_.matmul.rows; row += row_step_) {
      const uint4 pairs = call_.norm.rows > 0 ? normalize(row) : load_inputs(call_.matmul, row, input());
      if constexpr (StageT::kArithmetic == Arithmetic::kInt8)
        store_int8<StageT>(fused_.quantized, steps_, row, input(), pairs);
    }
  }

  // Zeroes the norm's partial sums for reuse. Call it after a grid barrier, as other warps may read them until then.
  __device__ __forceinline__ void clear_slots() const {
#pragma unroll 1
    for (int row = first_row_; row < call_.norm.rows && lane() == 0; row += row_step_)
      clear_slot(&fused_.signals->norm_dots[row][part_]);
  }

 private:
  static_assert(kWarpInputs == kWarpSize * kSliceColumns);

  [[nodiscard]] __device__ int input() const { return part_ * kWarpInputs + lane() * kSliceColumns; }

  __device__ __forceinline__ uint4 normalize(int row) {
    slice_.load<PartialSums::kMost>(row);
    const float4 dots = slice_.warp_dots(branch_gains_);
    float4* slots = fused_.signals->norm_dots[row];
    if (lane() == 0) post_slot(slots + part_, dots);
    __syncwarp();
    uint4 words{~0U, ~0U, ~0U, ~0U};
    if (lane() < row_warps_) spin_until([&] { return has_arrived(words = peek_slot(slots + lane())); });
    __syncwarp();
    return slice_.store(row, warp_sums(slot_values(words)), next_gains_);
  }

  const FusedArgs& fused_;
  const MatmulCall& call_;
  int steps_;
  int row_warps_;
  int part_;
  int row_step_;
  int first_row_;
  NormSlice slice_;
  NormSlice::Values branch_gains_;
  NormSlice::Values next_gains_;
};

// The fused kernel's last phase: RoPE and the KV-cache write, in which each warp takes one head at a time. A warp loads
// its first head's norm weights and frequencies before the grid barrier, to overlap the wait.
template <int kDims>
__device__ __forceinline__ void apply_fused_rope(const RopeArgs& args, GridBarrier& barrier) {
  using Head = RopeHead<kDims, kMaxFusedRopeSums>;
  const int slots = args.heads + 2 * args.kv_heads;
  const int heads = args.sequences.count * args.sequences.max_rows * slots;
  barrier.arrive();
#pragma unroll 1
  for (int first = 0; first < heads; first += grid_warps()) {
    const int own = first + grid_warp();
    const int row = min(own, heads - 1) / slots;
    const Head head(args, row / args.sequences.max_rows, row % args.sequences.max_rows, own - row * slots);
    const auto constants = head.exists() ? head.load_constants() : typename Head::Constants{};
    if (first == 0) barrier.wait();
    if (head.exists()) head.template finish<false>(head.load_input(), constants);
  }
}

template <typename StageT>
__global__ void __launch_bounds__(StageT::kThreads, StageT::kResident)
    fused_kernel(const __grid_constant__ FusedArgs fused) {
  GridBarrier barrier(&fused.signals->barrier);
#pragma unroll 1
  for (int index = 0; index < fused.count; ++index) {
    const LinearArgs& args = fused.calls[index].matmul;
    const WorkSplit& split = fused.splits[index];
    if (index > 0) barrier.arrive();
    prefetch_first_tiles(args.weights, split, own_share<StageT>(split), StageT::panel_thread());
    Prefetcher<StageT> stages(args, split, fused.quantized);
    if (StageT::kInt8Rows || fused.calls[index].norm.rows > 0) {
      InputMaker<StageT> maker(fused, index);
      if (index > 0) barrier.wait();
      maker.make();
      barrier.arrive();
      barrier.wait();
      maker.clear_slots();
    } else if (index > 0) {
      barrier.wait();
    }
    stages.start();
    multiply_share(stages, args, split, fused.slots);
  }
  if (fused.rope.head_dim == 256) apply_fused_rope<4>(fused.rope, barrier);
  if (fused.rope.head_dim == 512) apply_fused_rope<8>(fused.rope, barrier);
}

}  // namespace ampflash::cuda
