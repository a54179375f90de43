// RMSNorm, RoPE, the Hadamard rotation (if the cache uses one) and the KV-cache write for one query, key or value head,
// done by one warp. The standalone RoPE kernel and the fused matmul kernel share this code. They must give identical
// bits, so it uses intrinsics with explicit rounding.
#pragma once

#include "kernels/cache_codes.h"
#include "kernels/cuda/int4_store.cuh"
#include "kernels/cuda/partial_sums.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/hadamard.h"

namespace ampflash::cuda {

// Rotates (a, b) by `angle`. __sinf is accurate only near zero, and sinf uses local memory for large angles. So the
// angle is first reduced modulo 2 pi, with 2 pi split into two floats for precision.
__device__ inline void apply_rope(float& a, float& b, float angle, float magnitude) {
  const float periods = rintf(angle * 0.15915494F);
  const float rest = fmaf(periods, 1.7484555e-7F, fmaf(periods, -6.2831855F, angle));
  const float cosine = __cosf(rest) * magnitude;
  const float sine = __sinf(rest) * magnitude;
  const float rotated = fmaf(a, cosine, -b * sine);
  b = fmaf(b, cosine, a * sine);
  a = rotated;
}

// A lane's part of a head: kDims consecutive dimensions of its first half, and their RoPE partners in the second.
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

  [[nodiscard]] __device__ float sum_of_squares() const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kDims; ++i) squares = fmaf(low.at[i], low.at[i], fmaf(high.at[i], high.at[i], squares));
    return warp_reduce(squares, Sum{});
  }

  // Applies a Hadamard transform to each group of 64 dimensions. A group is spread over several lanes, so they exchange
  // values by shuffles. At head size 64, the one group covers both `low` and `high`.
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
    // write_cache.cu divides each value by the scale. This multiplies by one reciprocal, which is faster, so a value
    // close to halfway between two codes may round differently here.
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

// One head of one row. `slot` is the head's index among the row's query heads, key heads and value heads, in that
// order. `index` is the row's index within its sequence.
template <int kDims, int kPartialSums>
class RopeHead {
 public:
  using Head = Halves<kDims>;

  // The head as the matmul left it, in split-K partial sums.
  struct Input {
    PendingSum<kDims, kPartialSums> low;
    PendingSum<kDims, kPartialSums> high;
  };

  // The inputs that do not depend on the QKV matmul, and so can be loaded before it has finished.
  struct Constants {
    Pack<float, kDims> frequencies;
    Head gains;
    Head key_gains;
    int position;
    int64_t cache_offset;
    int64_t scales_offset;
  };

  __device__ RopeHead(const RopeArgs& args, int sequence, int index, int slot)
      : args_(args),
        extent_(sequence_extent(args.sequences, sequence)),
        sequence_(sequence),
        index_(index),
        slot_(slot) {}

  // Whether the row and the head are in range. (a | b) >= 0 means a >= 0 && b >= 0. extent_.length is never negative,
  // but testing it makes the compiler load it with the rest of `extent_`, which saves a round trip to memory.
  [[nodiscard]] __device__ bool exists() const {
    return (extent_.length | (extent_.rows - 1 - index_) | (args_.heads + 2 * args_.kv_heads - 1 - slot_)) >= 0;
  }

  [[nodiscard]] __device__ __forceinline__ Input load_input() const {
    return {{own_source(), args_.partial_sums}, {own_source() + Head::kHalf, args_.partial_sums}};
  }

  [[nodiscard]] __device__ __forceinline__ Constants load_constants() const {
    const bool takes_key_norm = is_query() && args_.cache.compact_keys && Head::first_dim() >= kCompactKeyPairs;
    const CachedToken place(args_.cache.table, sequence_, extent_.prefix() + index_);
    return {load_as<typename Head::Floats>(args_.frequencies + Head::first_dim()),
            Head::of_gains(is_query()   ? args_.q_norm
                           : is_value() ? nullptr
                                        : args_.k_norm),
            Head::of_gains(takes_key_norm ? args_.k_norm : nullptr),
            args_.position(sequence_, extent_, index_),
            place.offset(tensor(), head()),
            place.offset(scales(), head())};
  }

  // Transforms the head and stores it. With kGeneral false, the code is smaller, but supports only bf16 and int8
  // caches, and no M-RoPE (it ignores RopePositions::axes).
  template <bool kGeneral>
  __device__ __forceinline__ void finish(const Input& input, const Constants& constants) const {
    const Head values = transformed<kGeneral>({input.low.sum(), input.high.sum()}, constants);
    // Discards the split-K partial sums from L2, so that they are never written back to memory. Skipped if another warp
    // may still read the same cache line: if kDims is 1 (head size 64), or if k and v are the same tensor.
    if (kPartialSums > 1 && kDims > 1 && (is_query() || args_.k != args_.v)) {
      __syncwarp();
      discard_partial_sums(own_source(), args_.partial_sums);
      discard_partial_sums(own_source() + Head::kHalf, args_.partial_sums);
    }
    const int pairs = !is_query() && !is_value() && args_.cache.compact_keys ? kCompactKeyPairs : Head::kHalf;
    if (is_query()) return values.store(pairs, args_.q + offset());
    if (!is_scaled(args_.cache.codec))
      return values.store(pairs, static_cast<Bf16*>(tensor().data) + constants.cache_offset);
    uint8_t* bytes = static_cast<uint8_t*>(tensor().data) + constants.cache_offset;
    float* head_scales = scales().data + constants.scales_offset;
    if constexpr (kGeneral) {
      if (args_.cache.codec == CacheCodec::kInt4) return store_int4(values.low, values.high, pairs, bytes, head_scales);
    }
    values.store_bytes(pairs, kGeneral ? args_.cache.codec : CacheCodec::kInt8, bytes, head_scales);
  }

 private:
  [[nodiscard]] __device__ bool is_query() const { return slot_ < args_.heads; }
  [[nodiscard]] __device__ bool is_value() const { return slot_ >= args_.heads + args_.kv_heads; }
  [[nodiscard]] __device__ int head() const {
    return slot_ - (is_query() ? 0 : args_.heads) - (is_value() ? args_.kv_heads : 0);
  }
  [[nodiscard]] __device__ const PagedTensor& tensor() const { return is_value() ? args_.cache.v : args_.cache.k; }
  [[nodiscard]] __device__ const PagedScales& scales() const {
    return is_value() ? args_.cache.v_scales : args_.cache.k_scales;
  }
  [[nodiscard]] __device__ int64_t offset() const {
    return (extent_.first_row + index_) * args_.row_stride + int64_t{head()} * args_.head_dim;
  }
  [[nodiscard]] __device__ const Bf16* own_source() const {
    return (is_query() ? args_.q : is_value() ? args_.v : args_.k) + offset() + Head::first_dim();
  }

  template <bool kGeneral>
  [[nodiscard]] __device__ __forceinline__ Head transformed(Head values, const Constants& constants) const {
    const bool normalise = is_value() ? args_.normalise_values : args_.k_norm != nullptr;
    const float factor = normalise ? rsqrtf(fmaf(values.sum_of_squares(), 0.5F / Head::kHalf, args_.epsilon)) : 1;
#pragma unroll
    for (int i = 0; i < kDims; ++i) {
      float& low = values.low.at[i];
      float& high = values.high.at[i];
      low = __fmul_rn(low, factor * constants.gains.low.at[i] * constants.key_gains.low.at[i]);
      high = __fmul_rn(high, factor * constants.gains.high.at[i] * constants.key_gains.high.at[i]);
      if (is_value()) continue;
      int position = constants.position;
      if (kGeneral && args_.positions.axes != nullptr)
        position = args_.positions.axes[position * kRopeAxes + (Head::first_dim() + i) % kRopeAxes];
      const float frequency = constants.frequencies.at[i];
      // The angle is rounded to fp32 on purpose, to match Hugging Face transformers.
      apply_rope(low, high, __fmul_rn(static_cast<float>(position), frequency), frequency != 0 ? args_.magnitude : 1);
    }
    if (is_value() ? hadamard_values(args_.cache) : hadamard_keys(args_.cache)) values.apply_hadamard();
    return values;
  }

  const RopeArgs& args_;
  SequenceExtent extent_;
  int sequence_;
  int index_;
  int slot_;
};

}  // namespace ampflash::cuda
