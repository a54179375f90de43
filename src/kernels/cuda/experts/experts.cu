// The host side of a mixture-of-experts block. It takes three launches: routing, then the routed experts' two matmuls.
// The shared expert needs no routing, so its two matmuls join the first two launches.
#include "kernels/cuda/experts/launchers.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"

namespace ampflash::cuda {
namespace {

using PrefillRouter = RouterBlock<4, ExpertBatch::kMostRows>;

__global__ void __launch_bounds__(kExpertThreads) router_kernel(const __grid_constant__ Routing routing) {
  __shared__ PrefillRouter::Shared shared;
  PrefillRouter(routing, shared, static_cast<int>(blockIdx.x)).run();
}

// Writes each pair's activations in its expert's act-order. A thread takes one input of all of a batch's pairs.
__global__ void __launch_bounds__(kExpertThreads)
    order_kernel(const __grid_constant__ GroupedMatmul matmul, Bf16* ordered) {
  const ExpertBatch& batch = matmul.batches[blockIdx.x];
  const Matrix& weights = matmul.weights;
  const auto place = static_cast<int>(blockIdx.y * kExpertThreads + threadIdx.x);
  if (batch.rows == 0 || place >= weights.ordered_inputs) return;
  const int32_t input = weights.order[batch.expert * weights.ordered_inputs + place];
  const auto* x = static_cast<const Bf16*>(matmul.x);
  for (int row = 0; row < batch.rows; ++row) {
    const int64_t pair = batch.pairs[row];
    ordered[pair * weights.ordered_inputs + place] =
        input == kNoInput ? Bf16{0} : x[pair / matmul.pairs_in_row * weights.inputs + input];
  }
}

GroupedMatmul sized(GroupedMatmul matmul, int batches) {
  matmul.strips = matmul.weights.strips();
  matmul.steps = matmul.weights.steps();
  matmul.strip_bytes = matmul.weights.strip_bytes();
  matmul.blocks = batches * matmul.strips;
  return matmul;
}

class ExpertLauncher {
 public:
  ExpertLauncher(const ExpertsArgs& args, const Queue& queue)
      : args_(args),
        queue_(queue),
        routing_{args.router,  args.router_x, args.rows,     args.routed.gate_up.inputs, args.used_rows,
                 args.weights, args.distinct, args.counters, ExpertWorkspace(args)} {}

  void run() const {
    const GatedMlp& shared = args_.shared;
    const GatedMlp& routed = args_.routed;
    route(of_shared({shared.gate_up, shared.x, 1, shared.activated, args_.activation}));
    multiply({routed.gate_up, routed.x, args_.router.chosen, routed.activated, args_.activation},
             of_shared({shared.down, shared.activated, 1, shared.out}));
    multiply({routed.down, routed.activated, 1, routed.out}, {});
  }

 private:
  [[nodiscard]] GroupedMatmul of_shared(GroupedMatmul matmul) const {
    if (args_.shared.x == nullptr) return {};
    matmul.rows = args_.rows;
    return sized(matmul, ceil_div(args_.rows, ExpertBatch::kRoundRows));
  }

  void route(const GroupedMatmul& beside) const {
    if (routing_.workspace.is_round) {
      launch_round({routing_, RoundRouter::blocks(routing_), {beside}}, queue_);
    } else {
      launch(router_kernel, dim3(PrefillRouter::blocks(routing_)), kExpertThreads, queue_, routing_);
    }
  }

  void multiply(GroupedMatmul matmul, const GroupedMatmul& beside) const {
    const ExpertWorkspace& workspace = routing_.workspace;
    const Arithmetic arithmetic = args_.arithmetic_of(matmul.weights);
    matmul.batches = workspace.batches;
    matmul = sized(matmul, workspace.most_batches);
    if (matmul.weights.ordered_inputs > 0) {
      auto* ordered = reinterpret_cast<Bf16*>(workspace.inputs);
      launch(order_kernel, dim3(workspace.most_batches, ceil_div(matmul.weights.ordered_inputs, kExpertThreads)),
             kExpertThreads, queue_, matmul, ordered);
      matmul.weights = matmul.weights.without_order();
      matmul.x = ordered;
      matmul.pairs_in_row = 1;
    }
    if (workspace.is_round) return launch_round({routing_, 0, {beside, matmul}}, queue_);
    switch (arithmetic) {
      case Arithmetic::kBf16:
        return launch_bf16(matmul, queue_);
      case Arithmetic::kFp16:
        return launch_fp16(matmul, queue_);
      case Arithmetic::kInt8:
      case Arithmetic::kInt8PerToken:
        return launch_int8(matmul, args_.rows * args_.router.chosen / matmul.pairs_in_row,
                           reinterpret_cast<Int8Inputs*>(workspace.inputs), queue_);
    }
  }

  const ExpertsArgs& args_;
  const Queue& queue_;
  Routing routing_;
};

}  // namespace

void experts(const ExpertsArgs& args, const Queue& queue) { ExpertLauncher(args, queue).run(); }

}  // namespace ampflash::cuda
