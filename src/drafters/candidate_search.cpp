#include "drafters/candidate_search.h"

namespace ampflash {
namespace {

CandidateTable take_table(Scratch& scratch, int count, int ranks) {
  const size_t size = size_t{kMaxLogitRows} * count;
  return {scratch.take<TokenId>(size), scratch.take<float>(size), scratch.take<float>(size * count * ranks), count};
}

}  // namespace

CandidateSearch::CandidateSearch(Scratch& scratch, int count, int ranks)
    : table_(take_table(scratch, count, ranks)), beam_(scratch) {}

void CandidateSearch::choose_candidates(const Pass& blocks, const Proposals& of_blocks) const {
  const int sequences = blocks.sequences.count;
  blocks.backend().for_cells(sequences * of_blocks.depth, of_blocks.shards() * table_.count,
                             MergeCandidates{table_, of_blocks, sequences});
}

void CandidateSearch::search(const Pass& blocks, const RoundStart& start, const Proposals& of_blocks,
                             const Proposals& proposals) const {
  const Pass step = beam_.open(blocks, start, proposals);
  for (int depth = 0; depth < proposals.depth; ++depth) {
    step.backend().for_cells(
        step.rows(), table_.count,
        SelectCandidates{beam_.top_tokens(), table_, beam_.tokens(), proposals.width, of_blocks.depth, depth});
    beam_.extend(step, start, proposals, depth);
  }
}

Matrix load_codebook(const ModelSource& source, const std::string& module, int tokens, int width, Codec codec) {
  const StoredLinear stored(source.checkpoint, module, tokens, width);
  const MatrixPart all{TokenTable::require_floats(stored), {0, round_up(tokens, kStripOutputs)}};
  return source.loader.matrix({{all}, Join::kStacked, {0, width}, codec});
}

}  // namespace ampflash
