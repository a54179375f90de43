#pragma once

#include "drafters/beam.h"

namespace ampflash {

// A beam search for a drafter that keeps a few candidate tokens for each draft position, and scores each against every
// candidate of the position before (DFlash2 and DSpine). In the methods, `blocks` is the drafter's forward pass, and
// `of_blocks` describes where that pass left each position's top tokens.
class CandidateSearch {
 public:
  // `count` is the number of candidates for each position. table().scores gets room for `ranks` sets of scores, so that
  // the caller can all-gather them.
  CandidateSearch(Scratch& scratch, int count, int ranks);

  // Fills in the tokens and logits of table(). The caller must write table().scores before calling `search`.
  void choose_candidates(const Pass& blocks, const Proposals& of_blocks) const;
  [[nodiscard]] const CandidateTable& table() const { return table_; }
  // Runs the search. Its output, `proposals`, overwrites the pass's top tokens in the same buffer.
  void search(const Pass& blocks, const RoundStart& start, const Proposals& of_blocks,
              const Proposals& proposals) const;

  // Returns `proposals` changed to have a single vocabulary shard, which is the layout that `search` writes.
  [[nodiscard]] static Proposals merged(Proposals proposals) {
    proposals.shard_size = proposals.head_size;
    return proposals;
  }

 private:
  CandidateTable table_;
  Beam beam_;
};

// Loads a table with a row for each token, whole on every rank.
Matrix load_codebook(const ModelSource& source, const std::string& module, int tokens, int width, Codec codec);

}  // namespace ampflash
