#include "drafters/candidate_selector.h"

#include "drafters/dflash.h"

namespace ampflash {

CandidateSelector::CandidateSelector(const ModelSource& source, const DFlashSpec& spec, int vocab_size)
    : projection_(source.replicated(
          {source.checkpoint, "candidate_selector.hidden_projection", spec.selector_rank, spec.decoder.hidden_size})),
      predecessors_(load_codebook(source, "candidate_selector.predecessor_codebook", vocab_size, spec.selector_rank,
                                  spec.lookup_codec())),
      successors_(load_codebook(source, "candidate_selector.successor_codebook", vocab_size, spec.selector_rank,
                                spec.lookup_codec())),
      projected_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * spec.selector_rank * kMaxRanks)),
      before_(source.scratch.take<float>(size_t{kMaxLogitRows} * spec.selector_top_k * spec.selector_rank)),
      after_(source.scratch.take<float>(size_t{kMaxLogitRows} * spec.selector_top_k * spec.selector_rank)),
      search_(source.scratch, spec.selector_top_k, 1) {}

void CandidateSelector::rescore(const Pass& blocks, const RoundStart& start, const Proposals& of_blocks,
                                const Proposals& proposals) const {
  // All ranks must choose the same drafts, but tensor cores of different generations round differently. So every rank
  // scores the candidates with rank 0's result of this matmul.
  const size_t part = size_t{1} * blocks.rows() * projection_.outputs;
  MicroBatch(blocks, projection_.inputs)
      .matmul(projected_ + blocks.rank.shard.index * part, blocks.activations.normed, projection_);
  blocks.rank.collective->all_gather(projected_, part * sizeof(Bf16));
  search_.choose_candidates(blocks, of_blocks);
  const CandidateTable& table = search_.table();
  const int levels = start.sequences * of_blocks.depth;
  const int width = successors_.inputs;
  blocks.backend().for_cells(
      levels, table.count * width,
      LookUpCandidates{before_, after_, table, of_blocks, start, projected_, predecessors_, successors_});
  blocks.backend().for_cells(levels, table.count * table.count, ScoreSuccessors{table, before_, after_, width});
  search_.search(blocks, start, of_blocks, proposals);
}

}  // namespace ampflash
