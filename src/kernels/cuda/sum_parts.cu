#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void sum_parts_kernel(const __grid_constant__ SumPartsArgs args) {
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * 2;
  if (index >= args.size) return;
  float2 sum{};
  for (int part = 0; part < args.part_count; ++part) {
    const float2 pair = widen_pair(load_as<uint32_t>(args.parts[part] + index));
    sum = {sum.x + pair.x, sum.y + pair.y};
  }
  for (int part = 0; part < args.part_count; ++part) store_as(args.parts[part] + index, narrow_pair(sum.x, sum.y));
}

}  // namespace

void sum_parts(const SumPartsArgs& args, const Queue& queue) {
  launch(sum_parts_kernel, dim3(ceil_div<int64_t>(args.size / 2, kThreads)), kThreads, queue, args);
}

}  // namespace ampflash::cuda
