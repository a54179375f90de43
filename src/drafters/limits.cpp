#include "drafters/limits.h"

#include <bit>

#include "core/errors.h"

namespace ampflash {

int drafted_block_rows(int block_rows, int sequences, int rows) {
  // The block is shortened when the target cannot verify all of it, but not below this many tokens. 8 is known to cost
  // little: in DFlash's paper, a drafter trained on blocks of 16 and run at 8 is only about 2% worse than one trained
  // on 8. Shorter blocks are untested.
  constexpr int kShortest = 8;
  const int verifiable = sequences == 1 ? block_rows : kMostTimesAverageRows * ceil_div(rows, sequences);
  return std::min(fitting_block_rows(block_rows, sequences), std::max(kShortest, verifiable));
}

int beam_width(int sequences, int rows, int steps) {
  // Up to this many rows, a matmul on an RTX 3090 takes only as long as reading its weights. Each beam entry is a row,
  // so widening the beams costs nothing until all sequences together have this many entries.
  constexpr int kFreeRows = 16;
  // Use one beam entry for every three tokens of the draft tree. The beam can be much smaller than the tree, because it
  // holds only the nodes of one depth that get children.
  constexpr int kRowsPerSlot = 3;
  const int widest = std::min({kProposedTokens, kFreeRows / sequences, kMaxLogitRows / (sequences * steps)});
  return std::max(1, std::min(widest, ceil_div(rows, kRowsPerSlot * sequences)));
}

DrafterLimits DrafterLimits::of_model(Drafting drafting, int depth, int block_rows, Range rare_tokens) {
  DrafterLimits limits{
      .depth = depth, .block_rows = block_rows, .trees = drafting != Drafting::kChains, .rare_tokens = rare_tokens};
  if (drafting == Drafting::kTreesWithLookup) {
    // Matching as few as 3 tokens does little harm: lookup drafts from short matches get a low probability, so they
    // rarely displace the model's drafts from the tree.
    limits.min_match = 3;
    limits.max_match = 32;
  }
  return limits;
}

int DrafterLimits::steps(int sequences, int rows) const {
  const auto each = static_cast<unsigned>(ceil_div(rows, sequences));
  // Each step drafts one level of a tree. Doubling a tree's tokens (rows) makes it about two levels deeper: depth 3 for
  // 4 rows, 5 for 8, and 7 for 16.
  const int useful = trees ? static_cast<int>(std::bit_width(each * each)) - 2 : static_cast<int>(each) - 1;
  return std::clamp(useful, 1, depth);
}

int DrafterLimits::step_width(int sequences, int rows) const {
  if (!trees) return 1;
  const int count = steps(sequences, rows);
  const int width = beam_width(sequences, rows, count);
  if (!reruns_nodes || count == 1) return width;
  // With `reruns_nodes`, the last step runs 1 + (count - 1) * width rows for each sequence. Narrow the beam to keep
  // their total within kMostNodes: on an RTX 3090, a matmul of that many rows takes little longer than one of one row.
  constexpr int kMostNodes = 24;
  static_assert(kMostNodes <= kMaxTreeRows);
  return std::clamp((kMostNodes / sequences - 1) / (count - 1), 1, width);
}

void check_depth(int depth) {
  if (depth >= 1 && depth <= kMaxDepth) return;
  throw Error(concat("num_speculative_tokens is ", depth, " but must be from 1 to ", kMaxDepth));
}

}  // namespace ampflash
