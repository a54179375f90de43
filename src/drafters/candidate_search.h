#pragma once

#include "drafters/beam.h"

namespace ampflash {

// A beam search for a drafter that keeps a few candidate tokens for each draft position, and scores each against every
// candidate of the position before (DFlash2 and DSpine). `of_blocks` describes the top tokens of its forward pass.
class CandidateSearch {
 public:
  // The table's scores have room for a copy from each of `ranks`.
  CandidateSearch(Scratch& scratch, int count, int ranks);

  // Fills the table's tokens and logits. The caller then writes its scores.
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
