#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void embed_kernel(EmbedArgs args) {
  const int row = static_cast<int>(blockIdx.x);
  const int input = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * 2;
  if (input >= args.table.inputs) return;
  store_as(args.out + int64_t{row} * args.table.inputs + input,
           narrow_pair(embedded_value(args, row, input), embedded_value(args, row, input + 1)));
}

}  // namespace

void embed(const EmbedArgs& args, const Queue& queue) {
  launch(embed_kernel, dim3(args.rows, ceil_div(args.table.inputs / 2, kThreads)), kThreads, queue, args);
}

}  // namespace ampflash::cuda
