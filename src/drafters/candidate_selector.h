#pragma once

#include "drafters/candidate_search.h"

namespace ampflash {

struct DFlashSpec;

// The DFlash2 drafter's extra stage. DFlash predicts all draft positions independently. This stage then rescores each
// position's top tokens by how well they follow the previous draft token. Its weights are not sharded across ranks.
class CandidateSelector {
 public:
  CandidateSelector(const ModelSource& source, const DFlashSpec& spec, int vocab_size);

  // Rescores the top tokens that DFlash's forward pass, `blocks`, has produced. `of_blocks` describes where those
  // tokens are. `proposals` describes the output, which overwrites them in the same buffer.
  void rescore(const Pass& blocks, const RoundStart& start, const Proposals& of_blocks,
               const Proposals& proposals) const;

 private:
  Matrix projection_;
  Matrix predecessors_;
  Matrix successors_;
  // The hidden states times `projection_`, gathered from all cards: [card][row][DFlashSpec::selector_rank]. Only the
  // first card's part is used, so that all cards choose the same drafts.
  Bf16* projected_;
  // Vectors for each position: `before_` for the previous position's candidates, and `after_` for its own. The dot
  // product of one with the other says how well the second token follows the first.
  float* before_;
  float* after_;
  CandidateSearch search_;
};

}  // namespace ampflash
