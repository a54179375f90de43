#pragma once

#include <span>
#include <vector>

#include "core/numbers.h"

namespace ampflash {

// A distribution over the vocabulary, kept small: its unlikely tokens count together as one outcome.
class Distribution {
 public:
  // `log_total` is the log-sum-exp of `logits`.
  Distribution(std::span<const float> logits, float log_total);

  // KL(this distribution || the one that `logits` gives), in nats. It is NaN if either is not finite.
  [[nodiscard]] double divergence_of(std::span<const float> logits, float log_total) const;

 private:
  struct Entry {
    TokenId token;
    float logprob;
  };

  std::vector<Entry> likely_;
  bool is_finite_;
};

}  // namespace ampflash
