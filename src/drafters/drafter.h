#pragma once

#include <span>
#include <utility>
#include <vector>

#include "models/decoder.h"

namespace ampflash {

// The most rows that get logits at once.
inline constexpr int kMaxLogitRows = 128;

using ScoredTokens = std::vector<std::pair<TokenId, float>>;

struct Draft {
  TokenId id = 0;
  ScoredTokens top;  // logits, where the drafter has any
};

// A sequence's place in a round.
struct Offer {
  int sequence;
  std::span<const TokenId> history;  // ends with the anchor, which the target has not read yet
  std::span<TokenId> drafts;
  bool traced;
};

// Guesses the target's next tokens. A wrong guess costs time and never changes the answer. This base class is the
// drafter that guesses nothing. A round calls `offer` for each sequence, then `propose`, and `observe` after the
// target.
class Drafter {
 public:
  Drafter() = default;
  virtual ~Drafter() = default;
  Drafter(const Drafter&) = delete;
  Drafter& operator=(const Drafter&) = delete;

  // The most drafts for each of this many sequences.
  [[nodiscard]] virtual int depth(int /*sequences*/) const { return 0; }

  // On the host. Returns how many drafts the sequence gets, and writes those that are known already.
  virtual int offer(const Offer& /*offer*/) { return 0; }

  // On the device, perhaps from a graph. Writes the other drafts into the tokens of the verifying pass.
  virtual void propose(const Pass& /*verification*/, TokenId* /*tokens*/) const {}

  // The target layers whose outputs `observe` finds in the activations.
  [[nodiscard]] virtual std::span<const int> taps() const { return {}; }

  // On the device, after any pass of the target. Rejected rows need no care: they lie past the sequence's new end.
  virtual void observe(const Pass& /*pass*/) const {}

  // After a round, the drafts of a traced offer.
  [[nodiscard]] virtual std::vector<Draft> trace(const Pass& /*verification*/, const Offer& offer) const {
    std::vector<Draft> drafts;
    for (const TokenId id : offer.drafts) drafts.push_back({.id = id});
    return drafts;
  }

  virtual void set_embedding_scale(float /*scale*/) {}

  // The weights that it reads in a round.
  [[nodiscard]] virtual size_t round_bytes() const { return 0; }

  // Its layers, if it has any, share the activations and the attention workspace.
  [[nodiscard]] virtual const Decoder* decoder() const { return nullptr; }
};

}  // namespace ampflash
