// The grouped matmul for prefill, in bf16.
#include "kernels/cuda/experts/grouped_matmul.cuh"
#include "kernels/cuda/experts/launchers.cuh"

namespace ampflash::cuda {
namespace {

__global__ void __launch_bounds__(kExpertThreads, 2) bf16_kernel(const __grid_constant__ GroupedMatmul matmul) {
  const BlockBatch batch(matmul, blockIdx.x);
  if (batch.rows > 0) multiply_bf16<ExpertBatch::kMostRows>(matmul, batch);
}

}  // namespace

void launch_bf16(const GroupedMatmul& matmul, const Queue& queue) {
  launch<kExpertSharedBytes>(bf16_kernel, dim3(matmul.blocks), kExpertThreads, queue, matmul);
}

}  // namespace ampflash::cuda
