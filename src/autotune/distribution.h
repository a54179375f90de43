#pragma once

#include <span>
#include <vector>

#include "core/numbers.h"

namespace ampflash {

// A probability distribution over the vocabulary. To save memory, it stores only the likely tokens, and treats all the
// others together as one outcome.
class Distribution {
 public:
  // `log_total` is the log-sum-exp of `logits`.
  Distribution(std::span<const float> logits, float log_total);

  // KL(this distribution || softmax(logits)), in nats. Returns NaN if either distribution's `log_total` is not finite.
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
