// The online softmax of one query, in base 2, spread over a quad (the four lanes that share an mma row). Weights are
// exp2(score - reference), where the reference is a lazily updated running maximum.
#pragma once

#include <numbers>

#include "kernels/cuda/attention/exchange.cuh"
#include "kernels/cuda/attention/instructions.cuh"

namespace ampflash::cuda::flash {

// Soft-capping: replaces each score by tanh(score * cap_factor). tanh is computed from exp2, because the tanh.approx
// instruction has an error of 2^-11, which multiplying by a cap of 30 or 50 would magnify.
__device__ __forceinline__ void apply_cap(OctetScores& scores, float cap_factor) {
#pragma unroll
  for (float& score : scores.of) {
    score = fmaf(-2, fast_inverse(fast_exp2(score * (2 * std::numbers::log2e_v<float> * cap_factor)) + 1), 1);
  }
}

__device__ __forceinline__ void apply_mask(OctetScores& scores, uint32_t visible) {
  visible >>= quad_lane() * 2;
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    if ((visible >> key_offset(i) & 1) == 0) scores.of[i] = kMinusInfinity;
  }
}

// The dequantization scales of the cached values (V) at this thread's eight key positions, in the order of OctetScores.
// Unused with a 16-bit cache.
template <typename C>
struct ValueScales {
  __device__ explicit ValueScales(const float* tile_scales) {
    if constexpr (C::kScaled) {
#pragma unroll
      for (int i = 0; i < kThreadKeys; i += 2) {
        const float2 two = reinterpret_cast<const float2*>(tile_scales + key_offset(i))[quad_lane()];
        of[i] = two.x, of[i + 1] = two.y;
      }
    }
  }

  float of[kThreadKeys];
};

template <typename C>
class OnlineSoftmax {
 public:
  // Whether follow() is needed: one of this thread's scores may exceed the running maximum by more than kSlack.
  [[nodiscard]] __device__ bool outgrown(const OctetScores& scores, float factor, const ValueScales<C>& scales) const {
    if constexpr (C::kScaled) {
      // thread_peak() takes eight logarithms. An upper bound on it takes one: pair the highest score with the largest
      // scale, and add 2^-10 for the logarithm's error. A needless `true` is harmless, since follow() tests exactly.
      const float scale = highest([&](int i) { return fabsf(scales.of[i]); });
      return fmaf(highest([&](int i) { return scores.of[i]; }), factor, log_scale(scale) + 0x1p-10F) >
             reference_ + kSlack;
    }
    return thread_peak(scores, factor, scales) > reference_ + kSlack;
  }

  // Raises the running maximum (reference_) if a score of this query, in any of its four lanes, exceeds it by more than
  // kSlack. Returns the factor by which earlier sums must be rescaled.
  __device__ float follow(const OctetScores& scores, float factor, const ValueScales<C>& scales) {
    const float peak = quad_max(thread_peak(scores, factor, scales));
    const bool moves = peak > reference_ + kSlack;
    // Until the first key is seen, there are no sums to rescale.
    const float earlier = reference_ == kNoReference ? peak : reference_;
    const float decay = moves ? fast_exp2(earlier - peak) : 1;
    reference_ = moves ? peak : reference_;
    sum_ = __fmul_rn(sum_, decay);
    return decay;
  }

  __device__ OctetWeights weigh(const OctetScores& scores, float factor, const ValueScales<C>& scales) {
    OctetWeights weights;
#pragma unroll
    for (int i = 0; i < kThreadKeys; i += 2) {
      float low = fast_exp2(fmaf(scores.of[i], factor, -reference_));
      float high = fast_exp2(fmaf(scores.of[i + 1], factor, -reference_));
      sum_ += low + high;
      if constexpr (C::kScaled) low *= scales.of[i], high *= scales.of[i + 1];
      weights.halves[i / 2] = pack_halves<C::kBf16Weights>(low, high);
    }
    return weights;
  }

  struct Total {
    float inverse;     // 1 / the softmax denominator; 0 if the query saw no key
    float log_weight;  // log2 of the sum of exp2(score) over the keys
  };

  [[nodiscard]] __device__ Total total() const {
    const float sum = quad_sum(sum_);
    if (sum == 0) return {0, kMinusInfinity};
    return {fast_inverse(sum), reference_ + fast_log2(sum)};
  }

 private:
  // The running maximum moves only when a score exceeds it by this much, so most tiles skip rescaling the output.
  // Weights can then reach 2^kSlack, which must fit their type. The slack is 0 with fp16 accumulation, which has no
  // range to spare.
  static constexpr float kSlack = C::kFp16Sums ? 0 : C::kBf16Weights ? 24 : 15;
  // The running maximum before any key is seen. It is finite because -inf minus -inf, for a masked score, would be NaN.
  static constexpr float kNoReference = std::numeric_limits<float>::lowest();

  static __device__ float log_scale(float scale) { return fast_log2(fmaxf(scale, 0x1p-60F)); }

  // The greatest of at(0) to at(7), one for each of the thread's keys.
  template <typename At>
  static __device__ float highest(const At& at) {
    return fmaxf(fmaxf(fmaxf(at(0), at(1)), fmaxf(at(2), at(3))), fmaxf(fmaxf(at(4), at(5)), fmaxf(at(6), at(7))));
  }

  // The highest of this thread's scores, times `factor`. With a quantized cache, each softmax weight is later
  // multiplied by its value's scale and stored in fp16. So log2(scale) is added to each score here, which makes the
  // running maximum high enough that this product cannot overflow.
  static __device__ float thread_peak(const OctetScores& scores, float factor, const ValueScales<C>& scales) {
    const auto at = [&](int i) {
      if constexpr (C::kScaled) return fmaf(scores.of[i], factor, log_scale(fabsf(scales.of[i])));
      return scores.of[i];
    };
    const float peak = highest(at);
    return C::kScaled ? peak : __fmul_rn(peak, factor);
  }

  float reference_ = kNoReference;
  float sum_ = 0;
};

}  // namespace ampflash::cuda::flash
