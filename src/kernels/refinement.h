// Adds the product with a table's remainders to the logits of its int4 half, as far as sampling can tell.
//
// Greedy decoding and a small top-k see only the likeliest tokens, so only those are refined. Tokens fall into classes
// by their id modulo kTokenClasses, which keeps likely ones apart although their ids cluster. A token is refined if its
// logit exceeds the highest of the class that ranks just after `refined_classes`: at least that many are, and few more.
#pragma once

#include "kernels/remainders.h"
#include "kernels/sampling.h"

namespace ampflash {

inline constexpr int kTokenClasses = 4096;
inline constexpr int kRefinedClasses = 256;

struct RefineArgs {
  float* logits = nullptr;  // [rows][stride]
  int64_t stride = 0;       // a multiple of 128; the remainders have as many rows
  const Bf16* x = nullptr;  // [rows][remainders.inputs]
  int rows = 0;
  Remainders remainders;
  int tokens = 0;
  const SamplingRow* settings = nullptr;  // null for drafts, which are always likely tokens

  // A drafter proposes few tokens.
  [[nodiscard]] AMPFLASH_HOST_DEVICE int refined_classes() const {
    return kRefinedClasses / (settings == nullptr ? 4 : 1);
  }

  // Masks and penalties may lift any token, and logprobs count them all.
  [[nodiscard]] AMPFLASH_HOST_DEVICE bool refines_all(int row) const {
    if (settings == nullptr) return false;
    const SamplingRow& of = settings[row];
    const bool keeps_few = of.temperature == 0 || (of.top_k > 0 && of.top_k <= kRefinedClasses / 4);
    return !keeps_few || of.mask != kNoMask || of.penalties.count > 0 || of.top_count > 0;
  }
};

}  // namespace ampflash
