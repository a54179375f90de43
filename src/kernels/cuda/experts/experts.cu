// The host side of a mixture-of-experts block. A round normally takes two launches: one for routing, and one for both
// matmuls (gate_up and down) of the routed experts. The shared expert needs no routing, so its gate_up runs in the
// first launch, and its down in the second.
#include "kernels/cuda/experts/launchers.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"

namespace ampflash::cuda {
namespace {

using PrefillRouter = RouterBlock<4, ExpertBatch::kMostRows>;

__global__ void __launch_bounds__(kExpertThreads, 4) router_kernel(const __grid_constant__ Routing routing) {
  __shared__ PrefillRouter::Shared shared;
  PrefillRouter(routing, shared, static_cast<int>(blockIdx.x)).run();
}

// With GPTQ's act-order, each expert has its own order of inputs. For each (token, expert) pair, this copies the
// activations to a row of `ordered`, in that expert's order. A thread writes one column for all of an ExpertBatch.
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
    const GroupedMatmul shared_down = of_shared({shared.down, shared.activated, 1, shared.out});
    const GroupedMatmul gate_up =
        of_routed({routed.gate_up, routed.x, args_.router.chosen, routed.activated, args_.activation});
    const GroupedMatmul down = of_routed({routed.down, routed.activated, 1, routed.out});
    if (routing_.workspace.is_round && down.weights.ordered_inputs == 0) {
      launch_round({routing_, 0, {shared_down, in_order(gate_up), down}}, queue_);
      return;
    }
    multiply(gate_up, shared_down);
    multiply(down, {});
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

  [[nodiscard]] GroupedMatmul of_routed(GroupedMatmul matmul) const {
    matmul.batches = routing_.workspace.batches;
    return sized(matmul, routing_.workspace.most_batches);
  }

  // For weights with an act-order, queues the permutation of the activations, and returns the matmul that reads them.
  [[nodiscard]] GroupedMatmul in_order(GroupedMatmul matmul) const {
    if (matmul.weights.ordered_inputs == 0) return matmul;
    const ExpertWorkspace& workspace = routing_.workspace;
    auto* ordered = reinterpret_cast<Bf16*>(workspace.inputs);
    launch(order_kernel, dim3(workspace.most_batches, ceil_div(matmul.weights.ordered_inputs, kExpertThreads)),
           kExpertThreads, queue_, matmul, ordered);
    matmul.weights = matmul.weights.without_order();
    matmul.x = ordered;
    matmul.pairs_in_row = 1;
    return matmul;
  }

  void multiply(const GroupedMatmul& unordered, const GroupedMatmul& beside) const {
    const ExpertWorkspace& workspace = routing_.workspace;
    const GroupedMatmul matmul = in_order(unordered);
    if (workspace.is_round) {
      launch_round({routing_, 0, {beside, matmul}}, queue_);
      return;
    }
    switch (args_.arithmetic_of(unordered.weights)) {
      case Arithmetic::kBf16:
        launch_bf16(matmul, queue_);
        break;
      case Arithmetic::kFp16:
        launch_fp16(matmul, queue_);
        break;
      case Arithmetic::kInt8:
      case Arithmetic::kInt8PerToken:
        launch_int8(matmul, args_.rows * args_.router.chosen / matmul.pairs_in_row, workspace.inputs, queue_);
        break;
    }
  }

  const ExpertsArgs& args_;
  const Queue& queue_;
  Routing routing_;
};

}  // namespace

void experts(const ExpertsArgs& args, const Queue& queue) { ExpertLauncher(args, queue).run(); }

}  // namespace ampflash::cuda
