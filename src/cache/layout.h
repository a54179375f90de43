// The layout of the paged KV cache.
//
// The cache is one pool of equal-sized blocks. Layers with the same attention window form a group. A block holds one
// page: the keys and values of consecutive tokens of one sequence, for all layers of one group. For Gemma, a page has
// 32 tokens of the sliding-window layers, or several hundred tokens of the global layers.
//
// In a long prefill chunk, the early tokens leave the sliding window before the chunk ends. Their keys and values go to
// temporary "scratch pages", which hold only one layer and are overwritten by the next layer. A scratch page is smaller
// than a block, so a page table entry is not a block number, but an offset in a unit that divides both sizes.
//
// Recurrent layers keep a state of fixed size for each sequence, in place of keys and values. A layer's state is a
// matrix S, which sums up the sequence up to some token, and a log of the tokens after that (see kernels/delta_net.h).
// A block holds the states of one or more such layers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"
#include "kernels/delta_net.h"

namespace ampflash {

// Which positions of a sequence a group of layers keeps in the cache.
enum class CacheKind : uint8_t {
  kFull,    // every position
  kWindow,  // the latest positions only, so older pages are given back as the sequence grows
};

constexpr CacheKind cache_kind_of(int window) { return window > 0 ? CacheKind::kWindow : CacheKind::kFull; }

// Prefill leaves this many of a prompt's last tokens in the recurrent state's log, without adding them to its matrix S,
// so that a later prompt that differs in them can still reuse the state. A logged token is rounded differently from one
// that prefill adds to S. So the number is the same for all drafters, to keep replies independent of the drafter.
inline constexpr int kStateTail = 8;

// The shape of one layer's keys and values, or of its recurrent state, on one rank.
struct CachedLayer {
  int kv_heads = 0;
  int head_dim = 0;
  int window = 0;
  bool compact_keys = false;
  CacheCodec codec = CacheCodec::kHalf;
  // Set only for a recurrent layer: the size of its matrix S, and of one token's entry in its log.
  int64_t matrix_bytes = 0;
  int64_t log_entry_bytes = 0;

  static CachedLayer recurrent(DeltaNetShape shape) {
    return {.matrix_bytes = shape.matrix_bytes(), .log_entry_bytes = shape.state_bytes(1) - shape.matrix_bytes()};
  }

  [[nodiscard]] bool is_recurrent() const { return matrix_bytes > 0; }
  [[nodiscard]] int key_dims() const { return compact_keys ? kCompactKeyDims : head_dim; }
  [[nodiscard]] int64_t token_bytes() const {
    const int words = scale_words(codec, key_dims()) + scale_words(codec, head_dim);
    return int64_t{kv_heads} * (head_bytes(codec, key_dims() + head_dim) + 4 * words);
  }
};

struct CacheGroup {
  CacheKind kind = CacheKind::kFull;
  int window = 0;
  int page_tokens = 0;
  int64_t token_bytes = 0;
  int table_offset = 0;        // where the group's entries begin in a sequence's page table
  int table_size = 0;          // the group's number of entries, a power of two; page n uses entry n % table_size
  int64_t table_unit = 0;      // a page table entry times this is the page's byte offset in the cache
  int64_t scratch_stride = 0;  // bytes from one scratch page to the next; 0 if the group uses none

  // How many positions the last token of a sequence of `length` tokens attends to.
  [[nodiscard]] int visible_tokens(int length) const;
  // The most pages of this group that a sequence of any length holds at once, if it grows by at most `step_rows` tokens
  // a step. INT_MAX for global layers.
  [[nodiscard]] int page_limit(int step_rows) const;
  // The first page that the token at `position` attends to.
  [[nodiscard]] int first_page(int position) const;
  // Like `page_limit`, for a sequence that grows to no more than `length` tokens.
  [[nodiscard]] int peak_pages(int length, int step_rows) const;
};

// One sequence's recurrent state (see kernels/delta_net.h). All zero for a model without recurrent layers.
struct StateLayout {
  int blocks = 0;
  int layers_per_block = 0;
  int64_t layer_stride = 0;  // bytes from one layer's state to the next within a block
  int64_t matrix_bytes = 0;  // the size of S, summed over the layers
  int log_tokens = 0;
  int most_deferred = 0;  // a round leaves S as it is if at most this many confirmed tokens are not yet in it
  int table_offset = 0;   // the index in a sequence's page table of its first state block's entry
};

class CacheLayout {
 public:
  // `lookahead` is the most rows that one sequence has in a decoding round.
  CacheLayout(std::vector<CachedLayer> layers, int max_length, int max_step_rows, int lookahead = 1);

  [[nodiscard]] std::span<const CacheGroup> groups() const { return groups_; }
  [[nodiscard]] const StateLayout& state() const { return state_; }
  [[nodiscard]] bool has_state() const { return state_.blocks > 0; }
  [[nodiscard]] const CachedLayer& layer(int index) const { return layers_[index]; }
  [[nodiscard]] int64_t block_bytes() const { return block_bytes_; }
  [[nodiscard]] int scratch_blocks() const { return scratch_blocks_; }
  [[nodiscard]] int table_size() const { return state_.table_offset + state_.blocks; }
  [[nodiscard]] int64_t peak_blocks(int length, int step_rows) const;

  // One layer's cache in the form that the kernels take. `blocks` is the start of the cache's memory. `tables` holds a
  // page table of table_size() entries for each sequence.
  [[nodiscard]] PagedCache view(int layer, std::byte* blocks, const int32_t* tables) const;
  // Like `view`, for a recurrent layer.
  [[nodiscard]] RecurrentCache state_view(int layer, std::byte* blocks, const int32_t* tables) const;

 private:
  struct Part {
    int group = 0;
    int64_t token_bytes_before = 0;
    int states_before = 0;  // for a recurrent layer, how many recurrent layers come before it
  };

  void plan_state(int layers, int lookahead);
  void plan_scratch(CacheGroup& group, int max_step_rows);

  std::vector<CachedLayer> layers_;
  std::vector<Part> parts_;  // where each layer lies within its group's pages
  std::vector<CacheGroup> groups_;
  StateLayout state_;
  int64_t block_bytes_ = 0;
  int scratch_blocks_ = 0;
};

}  // namespace ampflash
