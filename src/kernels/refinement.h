// An 8-bit LM head can be stored as two int4 matrices: a coarse one, and its quantization error (the remainders). The
// matmul reads only the coarse one, and gives rough logits. Refinement then adds the remainders' contribution to every
// logit that may be among a row's top k:
//
// 1. Refine the highest rough logits (the seeds). The k-th highest result is the floor: no top-k logit is below it.
// 2. Refine every token whose rough logit, plus a bound on its error (RoughError), reaches the floor.
//
// Seeds are found without sorting the vocabulary. Tokens are put in classes by id modulo kTokenClasses, and each
// class's highest logit is taken. The seeds are the tokens whose rough logits exceed the (n + 1)-th highest of these
// maxima, for n = RefineArgs::seeds().
//
// A drafter needs no exact top k, so it does only step 1.
#pragma once

#include "kernels/remainders.h"
#include "kernels/sampling.h"

namespace ampflash {

inline constexpr int kTokenClasses = 4096;
inline constexpr int kMaxRefinedTopK = 64;
inline constexpr int kDrafterSeeds = 64;

// How many of the highest rough logits to refine first. This exceeds `top_k` because rough logits may be out of order.
AMPFLASH_HOST_DEVICE constexpr int seeds_for(int top_k) { return 2 * top_k + 16; }

// Two sums over one quantization group of the LM head's input x, from which RoughError computes its bound. d is the
// input channel's pseudo-random offset (dither), which was added to its weights before they were split in two.
struct alignas(8) GroupMoments {
  float dither = 0;   // the sum of (d - kMeanLowBits) * x
  float squares = 0;  // the sum of x * x
};

// A probabilistic upper bound on a rough logit's error. That error is the sum of scale * (low - d) * x over the inputs,
// where `low` is a weight's low four bits and d its known pseudo-random offset (dither).
//
// The sum over d is computed exactly. The dither makes the bits of `low` independent and uniformly random. So, by
// Hoeffding's inequality, the sum over `low` exceeds its mean by 6 standard deviations with a probability below 1.5e-8.
class RoughError {
 public:
  static constexpr float kMeanLowBits = 7.5F;
  static constexpr float kDeviations = 6;

  AMPFLASH_HOST_DEVICE void add_group(float scale, GroupMoments moments) {
    mean_ -= scale * moments.dither;
    squares_ += scale * scale * moments.squares;
  }

  // Whether the logit must be refined: true if its rough or its true value may be at least `floor`, or if it is NaN.
  [[nodiscard]] AMPFLASH_HOST_DEVICE bool may_reach(float rough_logit, float floor) const {
    constexpr float kVarianceOfLowBits = 21.25F;
    const float gap = floor - rough_logit - mean_;  // NOLINTNEXTLINE(readability-simplify-boolean-expr): NaNs
    return !(rough_logit < floor && gap > 0 && gap * gap > kDeviations * kDeviations * kVarianceOfLowBits * squares_);
  }

 private:
  float mean_ = 0;
  float squares_ = 0;
};

struct RefineArgs {
  float* logits = nullptr;  // [rows][coarse.outputs]
  // The LM head's input. Shape: [rows][remainders.inputs].
  const Bf16* x = nullptr;
  int rows = 0;
  Matrix coarse;  // `coarse.outputs` must be a multiple of 128, and `remainders` must hold that many tokens
  Remainders remainders;
  int tokens = 0;
  const SamplingRow* settings = nullptr;  // [rows]; null for a drafter
  float cap = 0;                          // the soft cap that sampling will apply; 0 for none

  // Returns k if sampling depends only on the row's k highest logits. Returns 0 if every logit must be refined: masks
  // and penalties can bring any token to the top, and logprobs need the sum over the whole vocabulary.
  [[nodiscard]] AMPFLASH_HOST_DEVICE int top_k(int row) const {
    const SamplingRow& of = settings[row];
    if (of.mask != kNoMask || of.penalties.count > 0 || of.top_count > 0) return 0;
    if (of.temperature == 0) return 1;
    return of.top_k <= kMaxRefinedTopK ? of.top_k : 0;
  }

  [[nodiscard]] AMPFLASH_HOST_DEVICE int seeds(int row) const {
    return settings == nullptr ? kDrafterSeeds : seeds_for(top_k(row));
  }

  // The soft cap can round slightly different logits to the same float, and top-k keeps all ties. So this lowers
  // `cutoff` enough to include every logit that could tie with it after the cap.
  [[nodiscard]] AMPFLASH_HOST_DEVICE float floor_under(float cutoff) const {
    if (cap == 0) return cutoff;
    const float capped = tanhf(cutoff / cap) - 0x1p-19F;
    return capped > -1 ? cap * atanhf(capped) : -INFINITY;
  }
};

}  // namespace ampflash
