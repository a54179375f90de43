// RMSNorm, RoPE, any Hadamard rotation and the KV-cache write in one kernel. A warp takes one head of one row: a query,
// a key or a value. A lane holds kDims consecutive dimensions of the head's first half, and their RoPE partners in the
// second half. With few rows, memory latency dominates, so the kernel makes just two round trips: one for the
// sequence's extent, and one for everything else.
#include "kernels/cache_codes.h"
#include "kernels/cuda/int4_store.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/partial_sums.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/hadamard.h"

namespace ampflash::cuda {
namespace {

constexpr int kWarps = 4;

enum class Role : uint8_t { kQuery, kKey, kValue };

// Rotates (a, b) by `angle`. __sinf is accurate only near zero, and sinf uses local memory for large angles. So the
// angle is first reduced modulo 2 pi, with 2 pi split into two floats for precision.
__device__ void apply_rope(float& a, float& b, float angle, float magnitude) {
  const float periods = rintf(angle * 0.15915494F);
  const float rest = fmaf(periods, 1.7484555e-7F, fmaf(periods, -6.2831855F, angle));
  const float cosine = __cosf(rest) * magnitude;
  const float sine = __sinf(rest) * magnitude;
  const float rotated = a * cosine - b * sine;
  b = b * cosine + a * sine;
  a = rotated;
}

template <int kDims>
struct Halves {
  static constexpr int kHalf = kDims * kWarpSize;
  using Floats = Pack<float, kDims>;

  Floats low;
  Floats high;

  __device__ static int first_dim() { return static_cast<int>(threadIdx.x % kWarpSize) * kDims; }

  // Loads a norm's weights; a null pointer gives ones.
  __device__ static Halves of_gains(const float* gains) {
    Halves halves;
#pragma unroll
    for (int i = 0; i < kDims; ++i) halves.low.at[i] = halves.high.at[i] = 1;
    if (gains != nullptr) halves = {load_as<Floats>(gains + first_dim()), load_as<Floats>(gains + kHalf + first_dim())};
    return halves;
  }

  [[nodiscard]] __device__ float mean_square() const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kDims; ++i) squares += low.at[i] * low.at[i] + high.at[i] * high.at[i];
    return warp_reduce(squares, Sum{}) / (2 * kHalf);
  }

  // A block of the rotation spans several lanes, and at head size 64 both halves too.
  __device__ void apply_hadamard() {
    hadamard_butterflies<kDims>(low.at);
    hadamard_butterflies<kDims>(high.at);
#pragma unroll
    for (int i = 0; i < kDims; ++i) {
      float pair[2]{low.at[i] * kHadamardGain, high.at[i] * kHadamardGain};
      if constexpr (kHalf < kHadamardDims) hadamard_butterflies<2>(pair);
#pragma unroll
      for (int distance = 1; distance < std::min(kWarpSize, kHadamardDims / kDims); distance *= 2) {
        const float sign = (threadIdx.x & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
        for (float& value : pair) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, distance));
      }
      low.at[i] = pair[0];
      high.at[i] = pair[1];
    }
  }

  // store() and store_bytes() write the first `pairs` dimensions of the head's lower half, then those of its upper
  // half. That is the whole head, unless the cache stores only the dimensions of a key that RoPE rotates.
  __device__ void store(int pairs, Bf16* head) const {
    if (first_dim() >= pairs) return;
    store_bf16(head + first_dim(), low);
    store_bf16(head + pairs + first_dim(), high);
  }

  __device__ void store_bytes(int pairs, CacheCodec codec, uint8_t* head, float* scale) const {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < kDims; ++i) peak = max(peak, max(fabsf(low.at[i]), fabsf(high.at[i])));
    peak = warp_reduce(first_dim() < pairs ? peak : 0, Max{});
    if (first_dim() >= pairs) return;
    if (first_dim() == 0) *scale = cache_scale(codec, peak);
    // Multiplying by one reciprocal is faster than dividing each value by the scale, as write_cache.cu does. A value
    // close to halfway between two codes may therefore round differently here.
    const float inverse = peak > 0 ? largest_code(codec) / peak : 0;
    const auto encode = [&](const Floats& values) {
      Pack<uint8_t, kDims> codes;
#pragma unroll
      for (int i = 0; i < kDims; ++i) codes.at[i] = cache_code(codec, values.at[i] * inverse);
      return codes;
    };
    store_as(head + first_dim(), encode(low));
    store_as(head + pairs + first_dim(), encode(high));
  }
};

template <int kDims, int kPartialSums>
__global__ void __launch_bounds__(kWarps* kWarpSize) rope_kernel(const __grid_constant__ RopeArgs args) {
  using Head = Halves<kDims>;
  const int slot = static_cast<int>(blockIdx.y * kWarps + threadIdx.x / kWarpSize);
  const int sequence = static_cast<int>(blockIdx.z);
  const int index = static_cast<int>(blockIdx.x);
  const SequenceExtent extent = sequence_extent(args.sequences, sequence);
  // extent.length is never negative. Testing it makes the compiler load it together with the rest of `extent`, which
  // saves a round trip to memory.
  if ((extent.length | (extent.rows - 1 - index) | (args.heads + 2 * args.kv_heads - 1 - slot)) < 0) return;

  const int kv_slot = slot - args.heads;
  const Role role = kv_slot < 0 ? Role::kQuery : kv_slot < args.kv_heads ? Role::kKey : Role::kValue;
  const int head = role == Role::kQuery ? slot : role == Role::kKey ? kv_slot : kv_slot - args.kv_heads;
  const int64_t offset = (extent.first_row + index) * args.row_stride + int64_t{head} * args.head_dim;
  const Bf16* source = (role == Role::kQuery ? args.q : role == Role::kKey ? args.k : args.v) + offset;
  const PendingSum<kDims, kPartialSums> low(source + Head::first_dim(), args.partial_sums);
  const PendingSum<kDims, kPartialSums> high(source + Head::kHalf + Head::first_dim(), args.partial_sums);
  const auto frequencies = load_as<typename Head::Floats>(args.frequencies + Head::first_dim());
  const Head gains = Head::of_gains(role == Role::kQuery ? args.q_norm : role == Role::kKey ? args.k_norm : nullptr);
  const bool takes_key_norm = role == Role::kQuery && args.cache.compact_keys && Head::first_dim() >= kCompactKeyPairs;
  const Head key_gains = Head::of_gains(takes_key_norm ? args.k_norm : nullptr);
  const uint32_t ancestors = args.ancestors != nullptr ? args.ancestors[extent.first_row + index] : 0;
  const CachedToken place(args.cache.table, sequence, extent.prefix() + index);
  __syncwarp();  // stops the compiler from moving the loads down to their uses

  Head values{low.sum(), high.sum()};
  const bool normalise = role == Role::kValue ? args.normalise_values : args.k_norm != nullptr;
  const float factor = normalise ? rsqrtf(values.mean_square() + args.epsilon) : 1;
  const auto position = static_cast<float>(args.position(extent, index, ancestors));
#pragma unroll
  for (int i = 0; i < kDims; ++i) {
    values.low.at[i] *= factor * gains.low.at[i] * key_gains.low.at[i];
    values.high.at[i] *= factor * gains.high.at[i] * key_gains.high.at[i];
    // __fmul_rn prevents fusing this multiply, so the angle is rounded to fp32 as in transformers.
    const float angle = __fmul_rn(position, frequencies.at[i]);
    if (role != Role::kValue) apply_rope(values.low.at[i], values.high.at[i], angle, args.magnitude);
  }
  if (role == Role::kValue ? hadamard_values(args.cache) : hadamard_keys(args.cache)) values.apply_hadamard();

  // Discards the split-K partial sums from L2, so that they are never written back to memory. Skipped if another warp
  // may still read the same cache line: at head size 64, or if k and v are the same tensor.
  if (kPartialSums > 1 && kDims > 1 && (role == Role::kQuery || args.k != args.v)) {
    __syncwarp();
    discard_partial_sums(source + Head::first_dim(), args.partial_sums);
    discard_partial_sums(source + Head::kHalf + Head::first_dim(), args.partial_sums);
  }
  const bool is_key = role == Role::kKey;
  const int pairs = is_key && args.cache.compact_keys ? kCompactKeyPairs : Head::kHalf;
  const PagedTensor& tensor = is_key ? args.cache.k : args.cache.v;
  if (role == Role::kQuery) {
    values.store(pairs, args.q + offset);
  } else if (!is_scaled(args.cache.codec)) {
    values.store(pairs, static_cast<Bf16*>(tensor.data) + place.offset(tensor, head));
  } else {
    const PagedScales& scales = is_key ? args.cache.k_scales : args.cache.v_scales;
    uint8_t* bytes = static_cast<uint8_t*>(tensor.data) + place.offset(tensor, head);
    float* head_scales = scales.data + place.offset(scales, head);
    if (args.cache.codec == CacheCodec::kInt4) {
      store_int4(values.low, values.high, pairs, bytes, head_scales);
    } else {
      values.store_bytes(pairs, args.cache.codec, bytes, head_scales);
    }
  }
}

template <int kDims>
auto kernel_for(int partial_sums) {
  constexpr int kFew = PartialSums::kMost / 2;
  return partial_sums == 1      ? rope_kernel<kDims, 1>
         : partial_sums <= kFew ? rope_kernel<kDims, kFew>
                                : rope_kernel<kDims, PartialSums::kMost>;
}

}  // namespace

void rope(const RopeArgs& args, const Queue& queue) {
  const auto choose = args.head_dim == 64    ? kernel_for<1>
                      : args.head_dim == 128 ? kernel_for<2>
                      : args.head_dim == 256 ? kernel_for<4>
                                             : kernel_for<8>;
  const dim3 blocks(args.sequences.max_rows, ceil_div(args.heads + 2 * args.kv_heads, kWarps), args.sequences.count);
  launch(choose(args.partial_sums.count), blocks, kWarps * kWarpSize, queue, args);
}

}  // namespace ampflash::cuda
