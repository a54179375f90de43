// A block takes a row and holds it in registers. With few rows the cost is latency, so every load is issued first.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kPerThread = 8;

struct alignas(16) Values {
  float at[kPerThread];
};

__device__ Values load_bf16(const Bf16* source) {
  const auto words = load_as<uint4>(source);
  const float2 a = widen_pair(words.x);
  const float2 b = widen_pair(words.y);
  const float2 c = widen_pair(words.z);
  const float2 d = widen_pair(words.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

__device__ void store_bf16(Bf16* destination, const Values& v) {
  store_as(destination, uint4{narrow_pair(v.at[0], v.at[1]), narrow_pair(v.at[2], v.at[3]),
                              narrow_pair(v.at[4], v.at[5]), narrow_pair(v.at[6], v.at[7])});
}

__device__ Values rms_norm(Values values, const Values& weights, const AddNormArgs& args) {
  float squares = 0;
#pragma unroll
  for (const float value : values.at) squares += value * value;
  const float factor = rsqrtf(block_reduce(squares, Sum{}, 0.0F) / static_cast<float>(args.width) + args.epsilon);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) values.at[i] *= factor * weights.at[i];
  return values;
}

__global__ void __launch_bounds__(kMaxHiddenSize / kPerThread) add_norm_kernel(AddNormArgs args) {
  const int column = static_cast<int>(threadIdx.x) * kPerThread;
  const int64_t index = int64_t{blockIdx.x} * args.width + column;
  const bool inside = column < args.width;
  Values branch{};
  Values residual{};
  Values branch_norm{};
  Values next_norm{};
  if (inside) {
    branch = load_bf16(args.branch + index);
    if (!args.starts_stream) residual = load_as<Values>(args.residual + index);
    if (args.branch_norm != nullptr) branch_norm = load_as<Values>(args.branch_norm + column);
    next_norm = load_as<Values>(args.next_norm + column);
  }
  if (args.branch_norm != nullptr) branch = rms_norm(branch, branch_norm, args);
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) residual.at[i] = (residual.at[i] + branch.at[i]) * args.scale;
  const Values normed = rms_norm(residual, next_norm, args);
  if (!inside) return;
  store_bf16(args.normed + index, normed);
  store_as(args.residual + index, residual);
  if (args.tap != nullptr) store_bf16(args.tap + blockIdx.x * args.tap_stride + column, residual);
}

}  // namespace

void add_norm(const AddNormArgs& args, const Queue& queue) {
  launch(add_norm_kernel, dim3(args.rows), round_up(args.width / kPerThread, kWarpSize), queue, args);
}

}  // namespace ampflash::cuda
