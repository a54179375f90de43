// The kernel of a decoding round's experts. Each block finds its task and its weights' format at run time. So one
// launch can run the shared expert together with the router or the routed experts, even if their formats differ.
#include "kernels/cuda/experts/grouped_matmul.cuh"
#include "kernels/cuda/experts/launchers.cuh"
#include "kernels/cuda/grid_barrier.cuh"

namespace ampflash::cuda {
namespace {

// Called before the down matmul. Waits until all `strips` blocks of the gate_up matmul have written the batch's
// activations. That cannot deadlock: those blocks come earlier in the grid, so they have already started. If this block
// has to wait, it prefetches its weights into L2.
__device__ __forceinline__ void await_activations(const GroupedMatmul& matmul, const BlockBatch& batch, int strips) {
  const auto is_ready = [&] {
    int finished = 0;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                 : "=r"(finished)
                 : "l"(&matmul.batches[batch.index].activated_strips)
                 : "memory");
    return finished == strips;
  };
  if (__syncthreads_or(static_cast<int>(threadIdx.x == 0 && is_ready())) != 0) return;
  prefetch_bytes(batch.tiles, static_cast<int>(matmul.strip_bytes), static_cast<int>(threadIdx.x), kExpertThreads);
  if (threadIdx.x == 0) spin_until(is_ready);
  __syncthreads();
}

__device__ __forceinline__ void announce_activations(ExpertBatch& batch) {
  __syncthreads();
  if (threadIdx.x == 0)
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(&batch.activated_strips) : "memory");
}

__global__ void __launch_bounds__(kExpertThreads, 3) round_kernel(const __grid_constant__ RoundWork work) {
  int block = static_cast<int>(blockIdx.x) - work.router_blocks;
  if (block < 0) {
    auto& shared = *reinterpret_cast<RoundRouter::Shared*>(shared_pointer(ring_address()));
    RoundRouter(work.routing, shared, static_cast<int>(blockIdx.x)).run();
    return;
  }
  int part = 0;
#pragma unroll
  for (int earlier = 0; earlier < RoundWork::kRoutedAfter; ++earlier) {
    if (block < work.matmuls[earlier].blocks) break;
    block -= work.matmuls[earlier].blocks;
    ++part;
  }
  const GroupedMatmul& matmul = work.matmuls[part];
  const BlockBatch batch(matmul, block);
  if (batch.rows == 0) return;
  if (part == RoundWork::kRoutedAfter) await_activations(matmul, batch, work.matmuls[RoundWork::kRouted].strips);
  multiply_bf16<ExpertBatch::kRoundRows>(matmul, batch);
  if (part == RoundWork::kRouted && work.matmuls[RoundWork::kRoutedAfter].blocks > 0)
    announce_activations(matmul.batches[batch.index]);
}

}  // namespace

void launch_round(const RoundWork& work, const Queue& queue) {
  int blocks = work.router_blocks;
  for (const GroupedMatmul& matmul : work.matmuls) blocks += matmul.blocks;
  launch<kExpertSharedBytes>(round_kernel, dim3(blocks), kExpertThreads, queue, work);
}

}  // namespace ampflash::cuda
