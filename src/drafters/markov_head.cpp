#include "drafters/markov_head.h"

#include "drafters/dflash.h"

namespace ampflash {

MarkovHead::MarkovHead(const ModelSource& source, const DFlashSpec& spec, int vocab_size, int head_size)
    : input_(source,
             TokenTable::require_floats({source.checkpoint, "markov_head.markov_w1", vocab_size, spec.markov_rank}),
             spec.lookup_codec()),
      output_(source, {source.checkpoint, "markov_head.markov_w2", head_size, spec.markov_rank}, spec.head_codec),
      beam_(source.scratch) {
  Scratch::Lease lease = source.scratch.lease();
  // All leases start at the same scratch buffer, and DraftHead keeps its logits in that one. `propose` reads those
  // logits while it writes `logits_`, so skip the first buffer by taking 0 floats from it.
  lease.take<float>(0);
  // Room for the logits of one step of the beam search, which has at most kMaxLogitRows / 2 rows.
  logits_ = lease.take<float>(size_t{kMaxLogitRows / 2} * output_.shard_size());
}

void MarkovHead::propose(const Pass& blocks, const RoundStart& start, const DraftHead& head, const float* logits,
                         const Proposals& of_blocks, const Proposals& proposals) const {
  const Pass step = beam_.open(blocks, start, proposals);
  const int64_t tokens = output_.shard_size();
  for (int depth = 0; depth < proposals.depth; ++depth) {
    input_.embed(step, beam_.tokens());
    output_.project(step, step.activations.branch, step.rows(), logits_);
    step.backend().for_cells(step.rows(), output_.shard_size(),
                             AddLogits{logits_, tokens, logits + (of_blocks.first_row + depth) * tokens,
                                       of_blocks.block_rows * tokens, proposals.width});
    head.find_best(step, logits_, beam_.top_tokens());
    beam_.extend(step, start, proposals, depth);
  }
}

}  // namespace ampflash
