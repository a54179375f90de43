// The vision towers' kernels. In RoPE, a warp takes one query, key or value head of one image patch. In pooling, a warp
// takes one output token. In LayerNorm, a block takes one patch.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/reduce.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kWarps = 4;

__device__ int warp() { return static_cast<int>(blockIdx.x * kWarps + threadIdx.x / kWarpSize); }

template <typename Value>
__device__ float inverse_rms(int size, float epsilon, const Value& value_at) {
  float squares = 0;
  for (int dim = lane(); dim < size; dim += kWarpSize) squares += value_at(dim) * value_at(dim);
  return rsqrtf(warp_reduce(squares, Sum{}) / static_cast<float>(size) + epsilon);
}

__global__ void rope_patches_kernel(const __grid_constant__ RopePatchesArgs args) {
  const int patch = warp() / (3 * args.heads);
  const int head = warp() % (3 * args.heads);
  if (patch >= args.patches) return;
  const Bf16* data = args.head(patch, head);
  const float factor = inverse_rms(args.head_dim, args.epsilon, [&](int dim) { return to_float(data[dim]); });
  __syncwarp();
  for (int pair = lane(); pair < args.head_dim / 2; pair += kWarpSize) args.norm_and_rope(patch, head, pair, factor);
}

__global__ void pool_patches_kernel(const __grid_constant__ PoolPatchesArgs args) {
  const int token = warp();
  if (token >= args.tokens) return;
  const float factor = inverse_rms(args.width, args.epsilon, [&](int dim) { return args.value(token, dim); });
  for (int dim = lane(); dim < args.width; dim += kWarpSize) {
    args.out[int64_t{token} * args.width + dim] = narrowed(args.value(token, dim) * factor);
  }
}

__global__ void add_layer_norm_kernel(const __grid_constant__ AddLayerNormArgs args) {
  args.run_row(static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x), kWarps * kWarpSize,
               [](float part) { return block_reduce(part, Sum{}, 0.0F); });
}

}  // namespace

void rope_patches(const RopePatchesArgs& args, const Queue& queue) {
  launch(rope_patches_kernel, dim3(ceil_div(args.patches * 3 * args.heads, kWarps)), kWarps * kWarpSize, queue, args);
}

void pool_patches(const PoolPatchesArgs& args, const Queue& queue) {
  launch(pool_patches_kernel, dim3(ceil_div(args.tokens, kWarps)), kWarps * kWarpSize, queue, args);
}

void add_layer_norm(const AddLayerNormArgs& args, const Queue& queue) {
  launch(add_layer_norm_kernel, dim3(args.rows), kWarps * kWarpSize, queue, args);
}

}  // namespace ampflash::cuda
