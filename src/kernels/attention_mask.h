// Which keys a query attends to, shared by the CPU and GPU kernels. Every mask (causal, sliding window, draft tree,
// image) is expressed as one interval of keys, plus a bitmask of excluded keys (`holes`).
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "core/numbers.h"
#include "kernels/attention.h"

namespace ampflash {

// Keys are processed in tiles of this many, which start at multiples of it. A row's mask for a tile is one 32-bit word.
inline constexpr int kKeyTile = 32;

struct SequenceExtent {
  int first_row = 0;
  int rows = 0;
  int length = 0;

  [[nodiscard]] AMPFLASH_HOST_DEVICE int prefix() const { return length - rows; }
};

AMPFLASH_HOST_DEVICE inline SequenceExtent sequence_extent(const Sequences& sequences, int sequence) {
  const int first_row = sequences.row_starts[sequence];
  return {first_row, sequences.row_starts[sequence + 1] - first_row, sequences.lengths[sequence]};
}

AMPFLASH_HOST_DEVICE inline int count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return std::popcount(word);
#endif
}

// A word with its lowest `count` bits set. `count` may be negative (no bits) or above 32 (all bits).
AMPFLASH_HOST_DEVICE inline uint32_t low_bits(int count) { return count >= 32 ? ~0U : (1U << std::max(count, 0)) - 1; }

struct RowMask {
  int begin;
  int end;
  uint32_t holes;  // bit j hides the sequence's j-th new token, which is on another branch of a draft tree

  // Bit j is set if the row sees key first_key + j. `prefix` is the number of tokens cached before this pass.
  [[nodiscard]] AMPFLASH_HOST_DEVICE uint32_t visible(int first_key, int prefix) const {
    const uint32_t inside = low_bits(end - first_key) & ~low_bits(begin - first_key);
    const int shift = prefix - first_key;
    if (shift <= -32 || shift >= 32) return inside;
    return inside & ~(shift >= 0 ? holes << shift : holes >> -shift);
  }
};

AMPFLASH_HOST_DEVICE inline int window_begin(const AttentionArgs& args, int position) {
  return args.window_left < 0 || position < args.window_left ? 0 : position - args.window_left;
}

AMPFLASH_HOST_DEVICE inline bool is_tree(const AttentionArgs& args, const SequenceExtent& sequence) {
  return args.ancestors != nullptr && sequence.rows <= kMaxTreeRows;
}

AMPFLASH_HOST_DEVICE inline RowMask tree_mask(const AttentionArgs& args, const SequenceExtent& sequence, int row,
                                              uint32_t ancestors) {
  uint32_t seen = ancestors & low_bits(row + 1);
  const int prefix = sequence.prefix();
  const int begin = window_begin(args, prefix + count_bits(seen) - 1);
  // In a draft tree deeper than the sliding window, drop the ancestors that lie outside the window.
  while (args.window_left >= 0 && count_bits(seen) - 1 > args.window_left) seen &= seen - 1;
  return {std::max(std::min(begin, prefix), 0), prefix + row + 1, ~seen & low_bits(row + 1)};
}

AMPFLASH_HOST_DEVICE inline RowMask window_mask(const AttentionArgs& args, const SequenceExtent& sequence, int row) {
  const int position = sequence.prefix() + row;
  const int rows_after = sequence.rows - 1 - row;
  const int ahead = args.window_right < 0 ? rows_after : std::min(args.window_right, rows_after);
  return {window_begin(args, position), position + ahead + 1, 0};
}

// The row's entry in AttentionArgs::ancestors, or 0 without a tree. `row` counts from the sequence's first row.
AMPFLASH_HOST_DEVICE inline uint32_t row_ancestors(const AttentionArgs& args, const SequenceExtent& sequence, int row) {
  return args.ancestors == nullptr ? 0 : args.ancestors[sequence.first_row + row];
}

AMPFLASH_HOST_DEVICE inline RowMask row_mask(const AttentionArgs& args, const SequenceExtent& sequence, int row,
                                             uint32_t ancestors) {
  RowMask mask = is_tree(args, sequence) ? tree_mask(args, sequence, row, ancestors) : window_mask(args, sequence, row);
  if (args.spans != nullptr) {
    const KeySpan span = args.spans[sequence.first_row + row];
    if (args.span_rule == SpanRule::kOnly) mask = {sequence.length, 0, 0};
    if (span.last >= 0) {
      mask.end = std::max(mask.end, std::min(span.last, sequence.length - 1) + 1);
      if (args.span_rule != SpanRule::kInsideWindow) mask.begin = std::min(mask.begin, std::max(span.first, 0));
    }
  }
  return mask;
}

AMPFLASH_HOST_DEVICE inline RowMask row_mask(const AttentionArgs& args, const SequenceExtent& sequence, int row) {
  return row_mask(args, sequence, row, row_ancestors(args, sequence, row));
}

}  // namespace ampflash
