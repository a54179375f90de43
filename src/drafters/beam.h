// A beam search over draft tokens, as in EAGLE-2 (arXiv 2406.16858), for drafters in which each draft token depends on
// the previous one. Each step extends the likeliest partial drafts by one token. A beam of width 1 gives a single
// chain.
#pragma once

#include "drafters/drafter.h"

namespace ampflash {

class Beam {
 public:
  explicit Beam(Scratch& scratch);

  // Queues the kernel that fills the first step's input. Returns the Pass that every step of the search runs with. That
  // pass has `proposals.width` (the beam width) rows for each sequence.
  [[nodiscard]] Pass open(const Pass& round, const RoundStart& start, const Proposals& proposals) const;
  // Ends the search step for draft position `depth`: saves top_tokens() in `proposals`, and makes the likeliest of
  // those tokens the next step's input.
  void extend(const Pass& step, const RoundStart& start, const Proposals& proposals, int depth) const;

  // A step's input. For each row: its draft token, and the node that links that draft to its parent.
  [[nodiscard]] const TokenId* tokens() const { return rows_.tokens; }
  [[nodiscard]] const BeamNode* nodes() const { return nodes_.nodes; }
  // Where a step must write each row's top tokens, indexed by [vocabulary shard][row].
  [[nodiscard]] Sampled* top_tokens() const { return top_tokens_; }

 private:
  RoundRows rows_;
  BeamNodes nodes_;
  BeamNodes candidates_;
  Sampled* top_tokens_;
};

}  // namespace ampflash
