#pragma once

#include "drafters/beam.h"
#include "drafters/draft_head.h"

namespace ampflash {

struct DFlashSpec;

// The DSpark drafter's extra stage (arXiv 2607.05147). DFlash predicts all draft positions independently. This stage
// then adds to each position's logits a low-rank function of the previous draft token.
class MarkovHead {
 public:
  MarkovHead(const ModelSource& source, const DFlashSpec& spec, int vocab_size, int head_size);

  // Drafts by beam search. `logits` holds DFlash's logits for every draft position, before this head adds to them.
  // `of_blocks` tells which row of `logits` belongs to which position.
  void propose(const Pass& blocks, const RoundStart& start, const DraftHead& head, const float* logits,
               const Proposals& of_blocks, const Proposals& proposals) const;

  [[nodiscard]] size_t step_bytes() const { return output_.bytes(); }

 private:
  TokenTable input_;
  TokenTable output_;
  Beam beam_;
  float* logits_;
};

}  // namespace ampflash
