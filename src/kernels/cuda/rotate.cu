// A warp takes one head of one row: a query, a key or a value. A lane holds dimensions 2l and 2l + 1 of every 64 in
// the first half, with their partners in the second.
#include <cuda_fp8.h>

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

__device__ int dim_of(int run) { return run * kRunDims + 2 * static_cast<int>(threadIdx.x % kWarpSize); }

// Both store the first `pairs` dimensions of each half, side by side.
__device__ void store_halves(const Run (&runs)[kMaxRuns], int pairs, Bf16* head) {
#pragma unroll
  for (int i = 0; i < kMaxRuns; ++i) {
    if (dim_of(i) >= pairs) break;
    store_as(head + dim_of(i), narrow_pair(runs[i].low.x, runs[i].low.y));
    store_as(head + pairs + dim_of(i), narrow_pair(runs[i].high.x, runs[i].high.y));
  }
}

__device__ void store_bytes(const Run (&runs)[kMaxRuns], int pairs, CacheCodec codec, uint8_t* head, float* scale) {
  const auto largest = [](float2 pair) { return max(fabsf(pair.x), fabsf(pair.y)); };
  float peak = 0;
#pragma unroll
  for (int i = 0; i < kMaxRuns; ++i) {
    if (dim_of(i) < pairs) peak = max(peak, max(largest(runs[i].low), largest(runs[i].high)));
  }
  peak = warp_reduce(peak, Max{});
  if (dim_of(0) == 0) *scale = peak / largest_code(codec);
  const float inverse = peak > 0 ? largest_code(codec) / peak : 0;
  const auto encode = [&](float2 pair) -> uint16_t {
    pair = times(pair, {inverse, inverse});
    if (codec == CacheCodec::kFp8) return __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
    return __byte_perm(__float2int_rn(pair.x), __float2int_rn(pair.y), 0x40);
  };
#pragma unroll
  for (int i = 0; i < kMaxRuns; ++i) {
    if (dim_of(i) >= pairs) break;
    store_as(head + dim_of(i), encode(runs[i].low));
    store_as(head + pairs + dim_of(i), encode(runs[i].high));
  }
}

__global__ void __launch_bounds__(kWarps* kWarpSize) rotate_kernel(const __grid_constant__ RotateArgs args) {
  const int slot = static_cast<int>(blockIdx.y * kWarps + threadIdx.x / kWarpSize);
  const int sequence = static_cast<int>(blockIdx.z);
  const int row = args.sequences.row_starts[sequence] + static_cast<int>(blockIdx.x);
  if (row >= args.sequences.row_starts[sequence + 1] || slot >= args.heads + 2 * args.kv_heads) return;
  const int position = args.position(sequence, row);

  const int kv_slot = slot - args.heads;
  const Role role = kv_slot < 0 ? Role::kQuery : kv_slot < args.kv_heads ? Role::kKey : Role::kValue;
  const int head = role == Role::kQuery ? slot : kv_slot % args.kv_heads;
  const int64_t offset = row * args.row_stride + int64_t{head} * args.head_dim;
  const Bf16* source = (role == Role::kQuery ? args.q : role == Role::kKey ? args.k : args.v) + offset;
  const CachedToken place(args.cache.table, sequence, args.slot(sequence, row));

  Run runs[kMaxRuns];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kMaxRuns; ++i) {
    if (dim_of(i) < args.head_dim / 2) runs[i] = load_run(args, role, source, dim_of(i));
  }
#pragma unroll
  for (const Run& run : runs) {
    squares += run.low.x * run.low.x + run.low.y * run.low.y + run.high.x * run.high.x + run.high.y * run.high.y;
  }
  const bool normalise = role == Role::kValue ? args.normalise_values : args.k_norm != nullptr;
  const float factor =
      normalise ? rsqrtf(warp_reduce(squares, Sum{}) / static_cast<float>(args.head_dim) + args.epsilon) : 1;

#pragma unroll
  for (Run& run : runs) {
    run.low = times(times(run.low, {factor, factor}), run.low_weight);
    run.high = times(times(run.high, {factor, factor}), run.high_weight);
    if (role == Role::kValue) continue;
    // The product is rounded on its own, as the reference's angle is.
    turn(run.low.x, run.high.x, __fmul_rn(static_cast<float>(position), run.frequency.x), args.magnitude);
    turn(run.low.y, run.high.y, __fmul_rn(static_cast<float>(position), run.frequency.y), args.magnitude);
  }

  const bool is_key = role == Role::kKey;
  const int pairs = is_key && args.cache.compact_keys ? kCompactKeyPairs : args.head_dim / 2;
  const PagedTensor& tensor = is_key ? args.cache.k : args.cache.v;
  if (role == Role::kQuery) {
    store_halves(runs, pairs, args.q + offset);
  } else if (args.cache.codec == CacheCodec::kHalf) {
    store_halves(runs, pairs, static_cast<Bf16*>(tensor.data) + place.offset(tensor, head));
  } else {
    const PagedScales& scales = is_key ? args.cache.k_scales : args.cache.v_scales;
    store_bytes(runs, pairs, args.cache.codec, static_cast<uint8_t*>(tensor.data) + place.offset(tensor, head),
                scales.data + place.offset(scales, head));
  }
}

}  // namespace

void rotate(const RotateArgs& args, const Queue& queue) {
  const dim3 blocks(args.sequences.max_rows, ceil_div(args.heads + 2 * args.kv_heads, kWarps), args.sequences.count);
  launch(rotate_kernel, blocks, kWarps * kWarpSize, queue, args);
}

}  // namespace ampflash::cuda
