// The layout of the paged KV cache.
//
// The cache is one pool of equal-sized blocks. Layers with the same attention window form a group. A block holds one
// page: the keys and values of consecutive tokens of one sequence, for all layers of one group. For Gemma, a page has
// 32 tokens of the sliding-window layers, or several hundred tokens of the global layers.
//
// In a long prefill chunk, the early tokens leave the sliding window before the chunk ends. Their keys and values go to
// temporary "scratch pages", which hold only one layer and are overwritten by the next layer. A scratch page is smaller
// than a block, so a page table entry is not a block number, but an offset in a unit that divides both sizes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"

namespace ampflash {

// Which positions of a sequence a group of layers keeps in the cache.
enum class CacheKind : uint8_t {
  kFull,    // every position
  kWindow,  // the latest positions only, so older pages are given back as the sequence grows
};

constexpr CacheKind cache_kind_of(int window) { return window > 0 ? CacheKind::kWindow : CacheKind::kFull; }

// The shape of one layer's keys and values on one rank.
struct CachedLayer {
  int kv_heads = 0;
  int head_dim = 0;
  int window = 0;
  bool compact_keys = false;
  CacheCodec codec = CacheCodec::kHalf;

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

class CacheLayout {
 public:
  CacheLayout(std::vector<CachedLayer> layers, int max_length, int max_step_rows);

  [[nodiscard]] std::span<const CacheGroup> groups() const { return groups_; }
  [[nodiscard]] const CachedLayer& layer(int index) const { return layers_[index]; }
  [[nodiscard]] int64_t block_bytes() const { return block_bytes_; }
  [[nodiscard]] int scratch_blocks() const { return scratch_blocks_; }
  [[nodiscard]] int table_size() const { return groups_.back().table_offset + groups_.back().table_size; }
  [[nodiscard]] int64_t peak_blocks(int length, int step_rows) const;

  // One layer's cache in the form that the kernels take. `blocks` is the start of the cache's memory. `tables` holds a
  // page table of table_size() entries for each sequence.
  [[nodiscard]] PagedCache view(int layer, std::byte* blocks, const int32_t* tables) const;

 private:
  struct Part {
    int group;
    int64_t token_bytes_before;
  };

  void plan_scratch(CacheGroup& group, int max_step_rows);

  std::vector<CachedLayer> layers_;
  std::vector<Part> parts_;  // where each layer lies within its group's pages
  std::vector<CacheGroup> groups_;
  int64_t block_bytes_ = 0;
  int scratch_blocks_ = 0;
};

}  // namespace ampflash
