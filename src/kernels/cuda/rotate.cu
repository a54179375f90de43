// A warp takes one head of one row: a query, a key or a value. A lane holds dimensions 2l and 2l + 1 of every 64 in
// the first half, with their partners in the second.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/reduce.cuh"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kRunDims = 2 * kWarpSize;
constexpr int kMaxRuns = kMaxHeadDim / 2 / kRunDims;

enum class Role : uint8_t { kQuery, kKey, kValue };

__device__ float2 times(float2 a, float2 b) { return {a.x * b.x, a.y * b.y}; }

// The fast sine is only accurate near zero, and the exact one spills to local memory on large angles. So take whole
// turns off first, with 2 pi in two parts.
__device__ void turn(float& a, float& b, float angle, float magnitude) {
  const float turns = rintf(angle * 0.15915494F);
  const float rest = fmaf(turns, 1.7484555e-7F, fmaf(turns, -6.2831855F, angle));
  const float cosine = __cosf(rest) * magnitude;
  const float sine = __sinf(rest) * magnitude;
  const float turned = a * cosine - b * sine;
  b = b * cosine + a * sine;
  a = turned;
}

struct Run {
  float2 low{};
  float2 high{};
  float2 low_weight{1, 1};
  float2 high_weight{1, 1};
  float2 frequency{};
};

__device__ Run load_run(const RotateArgs& args, Role role, const Bf16* head, int dim) {
  const int half = args.head_dim / 2;
  Run run{widen_pair(load_as<uint32_t>(head + dim)), widen_pair(load_as<uint32_t>(head + half + dim))};
  if (role == Role::kValue) return run;
  run.frequency = load_as<float2>(args.frequencies + dim);
  if (const float* norm = role == Role::kQuery ? args.q_norm : args.k_norm) {
    run.low_weight = load_as<float2>(norm + dim);
    run.high_weight = load_as<float2>(norm + half + dim);
  }
  if (role == Role::kQuery && args.cache.compact_keys && dim >= kCompactKeyPairs) {
    run.low_weight = times(run.low_weight, load_as<float2>(args.k_norm + dim));
    run.high_weight = times(run.high_weight, load_as<float2>(args.k_norm + half + dim));
  }
  return run;
}

__global__ void __launch_bounds__(kWarps* kWarpSize) rotate_kernel(RotateArgs args) {
  const int lane = static_cast<int>(threadIdx.x % kWarpSize);
  const int slot = static_cast<int>(blockIdx.y * kWarps + threadIdx.x / kWarpSize);
  const int sequence = static_cast<int>(blockIdx.z);
  const int row = args.sequences.row_starts[sequence] + static_cast<int>(blockIdx.x);
  const int end = args.sequences.row_starts[sequence + 1];
  const int position = args.sequences.lengths[sequence] - (end - row);
  if (row >= end || slot >= args.heads + 2 * args.kv_heads) return;

  const int kv_slot = slot - args.heads;
  const Role role = kv_slot < 0 ? Role::kQuery : kv_slot < args.kv_heads ? Role::kKey : Role::kValue;
  const int head = role == Role::kQuery ? slot : kv_slot % args.kv_heads;
  const int64_t offset = row * args.row_stride + int64_t{head} * args.head_dim;
  const Bf16* source = (role == Role::kQuery ? args.q : role == Role::kKey ? args.k : args.v) + offset;
  Bf16* destination = role == Role::kQuery ? args.q + offset
                                           : cached_head(role == Role::kKey ? args.cache.k : args.cache.v,
                                                         args.cache.table, sequence, position, head);

  Run runs[kMaxRuns];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kMaxRuns; ++i) {
    const int dim = i * kRunDims + 2 * lane;
    if (dim < args.head_dim / 2) runs[i] = load_run(args, role, source, dim);
  }
#pragma unroll
  for (const Run& run : runs) {
    squares += run.low.x * run.low.x + run.low.y * run.low.y + run.high.x * run.high.x + run.high.y * run.high.y;
  }
  const bool normalise = role == Role::kValue ? args.normalise_values : args.k_norm != nullptr;
  const float factor =
      normalise ? rsqrtf(warp_reduce(squares, Sum{}) / static_cast<float>(args.head_dim) + args.epsilon) : 1;

  const int stored_pairs = role == Role::kKey && args.cache.compact_keys ? kCompactKeyPairs : args.head_dim / 2;
#pragma unroll
  for (int i = 0; i < kMaxRuns; ++i) {
    const int dim = i * kRunDims + 2 * lane;
    if (dim >= stored_pairs) break;
    float2 low = times(times(runs[i].low, {factor, factor}), runs[i].low_weight);
    float2 high = times(times(runs[i].high, {factor, factor}), runs[i].high_weight);
    if (role != Role::kValue) {
      // The product is rounded on its own, as the reference's angle is.
      turn(low.x, high.x, __fmul_rn(static_cast<float>(position), runs[i].frequency.x), args.magnitude);
      turn(low.y, high.y, __fmul_rn(static_cast<float>(position), runs[i].frequency.y), args.magnitude);
    }
    store_as(destination + dim, narrow_pair(low.x, low.y));
    store_as(destination + stored_pairs + dim, narrow_pair(high.x, high.y));
  }
}

}  // namespace

void rotate(const RotateArgs& args, const Queue& queue) {
  const dim3 blocks(args.sequences.max_rows, ceil_div(args.heads + 2 * args.kv_heads, kWarps), args.sequences.count);
  launch(rotate_kernel, blocks, kWarps * kWarpSize, queue, args);
}

}  // namespace ampflash::cuda
