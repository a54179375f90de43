#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void embed_kernel(EmbedArgs args) {
  const int64_t row = blockIdx.x;
  const int word = static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  const int words = args.table.inputs / 2;
  if (word >= words) return;
  const int output = args.tokens[row] - args.first_token;
  uint32_t pair = 0;
  if (output >= 0 && output < args.table.outputs) {
    const auto* strip = reinterpret_cast<const uint32_t*>(args.table.tile(output / kStripOutputs, 0));
    pair = strip[word * kStripOutputs + output % kStripOutputs];
  }
  store_as(args.out + (row * words + word) * 2, pair);
}

}  // namespace

void embed(const EmbedArgs& args, const Queue& queue) {
  launch(embed_kernel, dim3(args.rows, ceil_div(args.table.inputs / 2, kThreads)), kThreads, queue, args);
}

}  // namespace ampflash::cuda
