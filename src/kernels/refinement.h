// An LM head can be stored as two int4 matrices (remainders.h). The matmul reads only the coarse one, and gives rough
// logits. Refinement then adds the remainders' contribution to every logit that may be among a row's top k:
//
// 1. The tokens with the highest rough logits are the seeds. The k-th highest of their refined logits is a floor: the
//    row's true top k all reach it.
// 2. A token is refined if its rough logit, plus a bound on its error (RoughError), reaches the floor.
//
// Seeds are found without a sort. A token's class is its id modulo kTokenClasses, so likely tokens with neighbouring
// ids fall in different classes. The seeds are the tokens above the (n + 1)-th highest of the classes' maxima.
//
// A drafter's logits change no answer, so it refines just the seeds.
#pragma once

#include "kernels/remainders.h"
#include "kernels/sampling.h"

namespace ampflash {

inline constexpr int kTokenClasses = 4096;
inline constexpr int kMaxRefinedTopK = 64;
inline constexpr int kDrafterSeeds = 64;

// Rough logits misrank some tokens, so spare seeds raise the floor.
AMPFLASH_HOST_DEVICE constexpr int seeds_for(int top_k) { return 2 * top_k + 16; }

// Sums over one quantization group of the LM head's input x, where d is the dither.
struct alignas(8) GroupMoments {
  float dither = 0;   // the sum of (d - kMeanLowBits) * x
  float squares = 0;  // the sum of x * x
};

// Bounds what refinement adds to one logit: the sum of scale * (low - d) * x over all inputs.
//
// The part in d is known from the groups' moments. Whatever the weights are, the dither makes the four bits of every
// `low` independent coin tosses. By Hoeffding's inequality, the part in `low` then exceeds its mean by kDeviations
// standard deviations with a probability below exp(-kDeviations^2 / 2), which is 1.5e-8.
class RoughError {
 public:
  static constexpr float kMeanLowBits = 7.5F;
  static constexpr float kDeviations = 6;

  AMPFLASH_HOST_DEVICE void add_group(float scale, GroupMoments moments) {
    mean_ -= scale * moments.dither;
    squares_ += scale * scale * moments.squares;
  }

  // A rough logit that reaches the floor as it is must be refined too, or sampling would use it. NaNs return true.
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
  Matrix coarse;  // its outputs are a multiple of 128, and `remainders` must cover them all
  Remainders remainders;
  int tokens = 0;
  const SamplingRow* settings = nullptr;  // [rows]; null for a drafter
  float cap = 0;                          // the soft cap that sampling will apply; 0 for none

  // How many of the row's highest logits sampling depends on. Returns 0 if it needs them all: masks and penalties can
  // promote any token, and logprobs sum over all.
  [[nodiscard]] AMPFLASH_HOST_DEVICE int top_k(int row) const {
    const SamplingRow& of = settings[row];
    if (of.mask != kNoMask || of.penalties.count > 0 || of.top_count > 0) return 0;
    if (of.temperature == 0) return 1;
    return of.top_k <= kMaxRefinedTopK ? of.top_k : 0;
  }

  [[nodiscard]] AMPFLASH_HOST_DEVICE int seeds(int row) const {
    return settings == nullptr ? kDrafterSeeds : seeds_for(top_k(row));
  }

  // The soft cap rounds neighbouring logits to one value, and sampling keeps all tokens that tie at its cutoff. This
  // returns a logit below all that may tie with `cutoff`.
  [[nodiscard]] AMPFLASH_HOST_DEVICE float floor_under(float cutoff) const {
    if (cap == 0) return cutoff;
    const float capped = tanhf(cutoff / cap) - 0x1p-19F;
    return capped > -1 ? cap * atanhf(capped) : -INFINITY;
  }
};

}  // namespace ampflash
