// Logit biases, and the presence, frequency and repetition penalties as vLLM defines them. Penalties depend on how
// often each token has occurred, and those counts come from two sources. The host counts the tokens that it has already
// read back (SeenToken). The device adds the newer ones (RecentTokens): the previous decoding round's output if the
// host has not read it yet, and the draft tokens that precede the position being sampled.
#pragma once

#include <array>
#include <cstdint>

#include "core/numbers.h"
#include "kernels/attention.h"

namespace ampflash {

struct SeenToken {
  TokenId token = 0;
  int in_reply = 0;
  bool in_prompt = false;
  float bias = 0;
};

struct Penalties {
  float presence = 0;
  float frequency = 0;
  float repetition = 1;
  // The start of this row's entries in SampleArgs::seen, the list of tokens that have a bias or a penalty. A row's
  // entries are sorted by token id.
  int first = 0;
  int count = 0;  // the number of those entries; 0 turns biases and penalties off
};

struct RecentTokens {
  int count = 0;
  std::array<TokenId, 2 * kMaxTreeRows> tokens{};

  [[nodiscard]] AMPFLASH_HOST_DEVICE int occurrences(TokenId token, int end) const {
    int found = 0;
    for (int index = 0; index < end; ++index) found += tokens[index] == token ? 1 : 0;
    return found;
  }
};

class Adjustment {
 public:
  AMPFLASH_HOST_DEVICE Adjustment(const Penalties& penalties, const SeenToken& seen)
      : bias_(seen.bias),
        factor_(seen.in_prompt || seen.in_reply > 0 ? penalties.repetition : 1),
        cost_(seen.in_reply > 0 ? penalties.presence + penalties.frequency * static_cast<float>(seen.in_reply) : 0) {}

  [[nodiscard]] AMPFLASH_HOST_DEVICE float apply(float logit) const {
    logit += bias_;
    return (logit > 0 ? logit / factor_ : logit * factor_) - cost_;
  }

  // The inverse of apply(). It recovers the raw logit for logprobs, which are reported without biases and penalties.
  [[nodiscard]] AMPFLASH_HOST_DEVICE float undo(float logit) const {
    logit += cost_;
    return (logit > 0 ? logit * factor_ : logit / factor_) - bias_;
  }

 private:
  float bias_;
  float factor_;
  float cost_;
};

// The biases and penalties that apply to one row's logits.
class RowPenalties {
 public:
  AMPFLASH_HOST_DEVICE RowPenalties(const Penalties& penalties, const SeenToken* seen, const RecentTokens& recent)
      : penalties_(penalties), seen_(seen + penalties.first), recent_(recent) {}

  // Calls change(token, adjustment) once for each token that has a bias or a penalty. `step` threads share the work,
  // and `first` is this thread's index among them.
  template <typename Change>
  AMPFLASH_HOST_DEVICE void visit(int first, int step, const Change& change) const {
    for (int index = first; index < penalties_.count; index += step) change(seen_[index].token, adjust(seen_[index]));
    for (int index = first; index < recent_.count; index += step) {
      const TokenId token = recent_.tokens[index];
      if (recent_.occurrences(token, index) == 0 && find(token) == nullptr) change(token, adjust({token}));
    }
  }

  [[nodiscard]] AMPFLASH_HOST_DEVICE Adjustment of(TokenId token) const {
    const SeenToken* seen = find(token);
    return adjust(seen != nullptr ? *seen : SeenToken{token});
  }

 private:
  [[nodiscard]] AMPFLASH_HOST_DEVICE Adjustment adjust(SeenToken seen) const {
    seen.in_reply += recent_.occurrences(seen.token, recent_.count);
    return {penalties_, seen};
  }

  [[nodiscard]] AMPFLASH_HOST_DEVICE const SeenToken* find(TokenId token) const {
    int low = 0;
    for (int high = penalties_.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (seen_[middle].token <= token ? low : high) = middle;
    }
    return seen_[low].token == token ? seen_ + low : nullptr;
  }

  const Penalties& penalties_;
  const SeenToken* seen_;
  const RecentTokens& recent_;
};

}  // namespace ampflash
