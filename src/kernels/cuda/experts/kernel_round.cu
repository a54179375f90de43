// The kernel of a decoding round's experts. Each block finds its work and its weights' format at run time, so that a
// launch can hold the router, or routed experts, beside a shared expert of another format.
#include "kernels/cuda/experts/grouped_matmul.cuh"
#include "kernels/cuda/experts/launchers.cuh"

namespace ampflash::cuda {
namespace {

__global__ void __launch_bounds__(kExpertThreads, 3) round_kernel(const __grid_constant__ RoundWork work) {
  const int block = static_cast<int>(blockIdx.x) - work.router_blocks;
  if (block < 0) {
    auto& shared = *reinterpret_cast<RoundRouter::Shared*>(shared_pointer(ring_address()));
    RoundRouter(work.routing, shared, static_cast<int>(blockIdx.x)).run();
    return;
  }
  const bool is_first = block < work.matmuls[0].blocks;
  const GroupedMatmul& matmul = work.matmuls[is_first ? 0 : 1];
  const BlockBatch batch(matmul, is_first ? block : block - work.matmuls[0].blocks);
  if (batch.rows > 0) multiply_bf16<ExpertBatch::kRoundRows>(matmul, batch);
}

}  // namespace

void launch_round(const RoundWork& work, const Queue& queue) {
  launch<kExpertSharedBytes>(round_kernel, dim3(work.router_blocks + work.matmuls[0].blocks + work.matmuls[1].blocks),
                             kExpertThreads, queue, work);
}

}  // namespace ampflash::cuda
