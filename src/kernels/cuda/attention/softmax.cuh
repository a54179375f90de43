// The running softmax of one pair, spread over a quad, in base 2.
#pragma once

#include <numbers>

#include "kernels/cuda/attention/exchange.cuh"
#include "kernels/cuda/attention/instructions.cuh"

namespace ampflash::cuda::flash {

// tanh.approx is too coarse here: the cap multiplies its error of 2^-11 by 30 or 50.
__device__ __forceinline__ void apply_cap(OctetScores& scores, float cap_factor) {
#pragma unroll
  for (float& score : scores.of) {
    score = fmaf(-2, fast_inverse(fast_exp2(score * (2 * std::numbers::log2e_v<float> * cap_factor)) + 1), 1);
  }
}

__device__ __forceinline__ void apply_mask(OctetScores& scores, uint32_t visible) {
  visible >>= threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < kThreadKeys; ++i) {
    if ((visible >> key_offset(i) & 1) == 0) scores.of[i] = kMinusInfinity;
  }
}

template <typename C>
class Softmax {
 public:
  __device__ OctetWeights update(const OctetScores& scores, float factor, const float* value_scales) {
    float scales[kThreadKeys];
    if constexpr (C::kScaled) {
#pragma unroll
      for (int i = 0; i < kThreadKeys; i += 2) {
        const float2 two = reinterpret_cast<const float2*>(value_scales + key_offset(i))[Seat<C>::quad_lane()];
        scales[i] = two.x, scales[i + 1] = two.y;
      }
    }
    const float peak = quad_max(thread_peak(scores, factor, scales));
    const bool moves = peak > reference_ + kSlack;
    const float decay = moves ? fast_exp2(reference_ - peak) : 1;
    reference_ = moves ? peak : reference_;

    float weights[kThreadKeys];
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      weights[i] = fast_exp2(fmaf(scores.of[i], factor, -reference_));
      sum = i == 0 ? weights[i] : sum + weights[i];
      if constexpr (C::kScaled) weights[i] *= scales[i];
    }
    sum_ = fmaf(sum_, decay, sum);
    const auto pack = [&](int i) { return pack_halves<C::kBf16Weights>(weights[i], weights[i + 1]); };
    return {{pack(0), pack(2), pack(4), pack(6)}, decay};
  }

  struct Total {
    float inverse;     // of the denominator; 0 if the pair saw no key
    float log_weight;  // base 2
  };

  [[nodiscard]] __device__ Total total() const {
    const float sum = quad_sum(sum_);
    if (sum == 0) return {0, kMinusInfinity};
    return {fast_inverse(sum), reference_ + fast_log2(sum)};
  }

 private:
  // The reference follows the maximum only once it is this far behind, so most tiles leave the sums unscaled. fp16
  // sums have no range to spare for that.
  static constexpr float kSlack = C::kFp16Sums ? 0 : 6;
  static constexpr float kLeastScale = 0x1p-60F;

  // A value's scale goes into its fp16 weight. Counting it in the peak keeps that product in range, whatever the scale.
  static __device__ float thread_peak(const OctetScores& scores, float factor, const float (&scales)[kThreadKeys]) {
    float peak = kMinusInfinity;
#pragma unroll
    for (int i = 0; i < kThreadKeys; ++i) {
      if constexpr (C::kScaled) {
        peak = fmaxf(peak, fmaf(scores.of[i], factor, fast_log2(fmaxf(fabsf(scales[i]), kLeastScale))));
      } else {
        peak = fmaxf(peak, scores.of[i]);
      }
    }
    return C::kScaled ? peak : __fmul_rn(peak, factor);
  }

  float reference_ = std::numeric_limits<float>::lowest();  // finite, so that a masked score minus it is not NaN
  float sum_ = 0;
};

}  // namespace ampflash::cuda::flash
