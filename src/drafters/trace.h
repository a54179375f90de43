// Reads back a drafter's logits, for `ampflash doctor` and the tests. A broken drafter only slows generation down, so
// the fault cannot be detected from the generated text.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "kernels/round.h"

namespace ampflash {

using ScoredTokens = std::vector<std::pair<TokenId, float>>;

// The drafter's output for one draft position.
struct Draft {
  TokenId id = 0;    // the token drafted at this position
  ScoredTokens top;  // the tokens with the highest logits, highest first
};

// Returns the drafter's output at each draft position of one sequence, merged over the vocabulary shards. `proposals`
// must point at host memory. A beam search gives several chains of drafts. They are returned one after another, each in
// full from the first draft position.
std::vector<Draft> read_drafts(const Proposals& proposals, int sequence, int sequences);

}  // namespace ampflash
