// Paged attention: one description of the problem for every back end.
#pragma once

#include <cstdint>

namespace ampflash {

// Keys or values in pages. Strides count elements; a head's dimensions are contiguous.
struct PagedTensor {
  void* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

// Position p of sequence s is token p % page_tokens of page pages[s * stride + (p / page_tokens & index_mask)].
struct PageTable {
  const int32_t* pages = nullptr;
  int64_t stride = 0;
  int page_tokens = 0;  // a multiple of 16, not always a power of two
  int index_mask = -1;  // 2^n - 1 makes the table a ring, which is all that a sliding window needs
};

struct PagedCache {
  PagedTensor k;
  PagedTensor v;
  PageTable table;
  // Gemma's global layers (head size 512): k holds only dimensions 0-63 and 256-319 of each key, 128 values a head.
  // The key's other dimensions are the value's.
  bool compact_keys = false;
};

// A ragged batch. Sequence s owns rows row_starts[s] to row_starts[s + 1] - 1, the last of its lengths[s] positions.
// Both arrays live with the tensors, on the device, and may change between replays of a graph.
struct Sequences {
  const int32_t* row_starts = nullptr;
  const int32_t* lengths = nullptr;
  int count = 0;
  int total_rows = 0;
  int max_rows = 0;  // of any one sequence
};

struct AttentionArgs {
  const void* q = nullptr;  // [row][head][head_dim]
  void* out = nullptr;
  int64_t q_row_stride = 0;
  int64_t q_head_stride = 0;
  int64_t out_row_stride = 0;
  int64_t out_head_stride = 0;
  PagedCache cache;
  Sequences sequences;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float scale = 1;
  // The row at position p sees keys p - window_left to p + window_right; -1 lifts a bound, so (-1, 0) is causal.
  int window_left = -1;
  int window_right = 0;
  // A row's output is then the same, bit for bit, whichever other rows and sequences travel with it.
  bool row_invariant = false;
};

}  // namespace ampflash
