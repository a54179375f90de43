// Small operations that assemble the input of a multi-token prediction (MTP) layer. Each is a functor for
// Backend::for_cells.
//
// The MTP layer's row at position t pairs the hidden state at t with the embedding of token t + 1.
#pragma once

#include "kernels/draft_cells.h"

namespace ampflash {

// Points to the two halves of one row's input. Both pointers are null for an unused row.
struct MtpPair {
  const Bf16* embedding;
  const Bf16* state;
};

// After a forward pass of the target, lists the rows whose keys and values the MTP layer must cache. A kept token is a
// prompt token or an accepted one. The kept token at position t is paired with the target's hidden state at t - 1,
// which gives the MTP layer's row at t - 1. The token at position 0 has no earlier state, and gets no row. Launched
// over (1, the target pass's rows).
struct PairKeptTokens {
  MtpPair* pairs = nullptr;
  RoundRows out;                         // only `row_starts` and `lengths` are written
  Sequences sequences;                   // of the target's pass
  const Acceptance* accepted = nullptr;  // null in prefill
  const Bf16* embeddings = nullptr;      // [row][width], like `states`
  const Bf16* states = nullptr;
  int64_t width = 0;
  CachedStates earlier_states;

  AMPFLASH_HOST_DEVICE void operator()(int /*unused*/, int row) const {
    pairs[row] = {};
    if (row == 0) out.row_starts[0] = 0;
    int first = 0;
    for (int sequence = 0; sequence < sequences.count; ++sequence) {
      const SequenceExtent extent = sequence_extent(sequences, sequence);
      const int kept = accepted != nullptr ? accepted[sequence].count : extent.rows;
      const int skipped = extent.prefix() == 0 ? 1 : 0;
      const int end = first + kept - skipped;
      if (row >= first && row < end) pair(row, sequence, extent, row - first + skipped);
      if (row == sequence) {
        out.row_starts[sequence + 1] = end;
        out.lengths[sequence] = extent.prefix() + kept - 1;
      }
      first = end;
    }
  }

  // Points pairs[row] to the embedding of the sequence's index-th kept token, and the state of the token before it.
  AMPFLASH_HOST_DEVICE void pair(int row, int sequence, const SequenceExtent& extent, int index) const {
    const auto row_of = [&](int kept) {
      return extent.first_row + (accepted != nullptr ? accepted[sequence].rows[kept] : kept);
    };
    pairs[row] = {embeddings + row_of(index) * width,
                  index > 0 ? states + row_of(index - 1) * width : earlier_states.at(sequence, extent.prefix() - 1)};
  }
};

// Lists the rows of step `depth` of the MTP layer's beam search. Launched over (sequences, rows_of_step(depth)).
//
// The search grows a tree for each sequence. Node 0 is the sequence's last token, and each step after step 0 adds the
// `proposals.width` drafts of its beam as nodes. A node must attend to its ancestors but no other nodes, and a tree
// mask can hide only keys of the current pass, not cached ones. So each step runs all the nodes so far again, under a
// tree mask. With a beam of width 1 there is nothing to hide, so a step runs only the newest node.
struct OpenMtpStep {
  MtpPair* pairs = nullptr;
  RoundRows out;
  RoundStart start;
  Proposals proposals;
  int depth = 0;
  const BeamNode* beam = nullptr;
  const Bf16* embeddings = nullptr;  // where the embeddings of `out.tokens` will be
  const Bf16* states = nullptr;      // the previous step's output
  int64_t width = 0;
  CachedStates target_states;

  [[nodiscard]] AMPFLASH_HOST_DEVICE int first_node(int step) const { return proposals.width == 1 ? step : 0; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int rows_of_step(int step) const {
    return 1 + step * proposals.width - first_node(step);
  }

  AMPFLASH_HOST_DEVICE void operator()(int sequence, int index) const {
    const int rows = rows_of_step(depth);
    const int row = sequence * rows + index;
    const int node = first_node(depth) + index;
    const int root_position = start.cached(sequence) - 1;
    if (row == 0) out.row_starts[0] = 0;
    if (index == 0) {
      out.row_starts[sequence + 1] = row + rows;
      out.lengths[sequence] = root_position + first_node(depth) + rows;
    }
    uint32_t ancestors = 1;
    for (int each = node; each > 0; each = parent_of(sequence, each)) ancestors |= 1U << each;
    out.ancestors[row] = ancestors;
    if (node == 0) {
      out.tokens[row] = start.anchor(sequence);
      pairs[row] = {embeddings + row * width, target_states.at(sequence, root_position)};
      return;
    }
    const int parent_row = sequence * rows_of_step(depth - 1) + parent_of(sequence, node) - first_node(depth - 1);
    out.tokens[row] = Proposals::token_of(link_of(sequence, node));
    pairs[row] = {embeddings + row * width, states + parent_row * width};
  }

  [[nodiscard]] AMPFLASH_HOST_DEVICE int step_of(int node) const { return 1 + (node - 1) / proposals.width; }

  // The node's parent and token, packed as by Proposals::link(). An unused entry of a beam has the link kNoLink, which
  // is replaced by 0 here so that its row can run like any other.
  [[nodiscard]] AMPFLASH_HOST_DEVICE int link_of(int sequence, int node) const {
    const int list = node - 1 + proposals.width;
    return std::max(0, step_of(node) == depth
                           ? beam[sequence * proposals.width + list % proposals.width].link
                           : proposals.best[proposals.index(0, sequence, start.sequences, list)].token);
  }

  [[nodiscard]] AMPFLASH_HOST_DEVICE int parent_of(int sequence, int node) const {
    if (step_of(node) == 1) return 0;
    return 1 + (step_of(node) - 2) * proposals.width + Proposals::slot_of(link_of(sequence, node));
  }
};

// Writes each row's embedding and state side by side. Launched over (rows, width).
struct JoinMtpPairs {
  Bf16* out = nullptr;
  const MtpPair* pairs = nullptr;
  int64_t width = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int dim) const {
    const MtpPair pair = pairs[row];
    out[2 * width * row + dim] = pair.state != nullptr ? pair.embedding[dim] : Bf16{};
    out[2 * width * row + width + dim] = pair.state != nullptr ? pair.state[dim] : Bf16{};
  }
};

// Gathers the rows of the newest beam, which are the last `beam_width` of each sequence's `rows` rows in `x`. If `rows`
// is less than `beam_width`, the first row is repeated. Launched over (sequences * beam_width, width).
struct TakeBeamRows {
  Bf16* out = nullptr;
  const Bf16* x = nullptr;
  int64_t width = 0;
  int rows = 0;
  int beam_width = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int dim) const {
    const int from = row / beam_width * rows + std::max(0, rows - beam_width + row % beam_width);
    out[row * width + dim] = x[from * width + dim];
  }
};

}  // namespace ampflash
