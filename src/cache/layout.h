// How keys and values lie in memory.
//
// The cache is one pool of equal blocks. Layers with the same window form a group, and a block that a group takes
// becomes one of its pages: as many tokens as fit, for all of the group's layers. Gemma's sliding layers get 32 tokens
// to a block and its global ones some hundreds, so the kinds share the pool with no split fixed in advance.
//
// A long chunk's sliding pages that are behind the window by its end lie in scratch blocks. There a page is only as
// large as one layer's part of it. So the layers' parts overlap, which is harmless: each layer is done with its keys
// before the next writes its own. To address both kinds of page, a table counts in units smaller than a block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/attention.h"

namespace ampflash {

struct CachedLayer {
  int kv_heads = 0;
  int head_dim = 0;
  int window = 0;  // 0: none
  bool compact_keys = false;
  CacheCodec codec = CacheCodec::kHalf;

  [[nodiscard]] int key_dims() const { return compact_keys ? kCompactKeyDims : head_dim; }
  [[nodiscard]] int64_t token_bytes() const {
    const int64_t scale_bytes = codec == CacheCodec::kHalf ? 0 : 2 * sizeof(float);
    return kv_heads * (int64_t{key_dims() + head_dim} * element_bytes(codec) + scale_bytes);
  }
};

struct CacheGroup {
  int window = 0;
  int page_tokens = 0;
  int64_t token_bytes = 0;
  int table_offset = 0;        // within a sequence's page table
  int table_size = 0;          // a power of two: the table is a ring
  int64_t table_unit = 0;      // bytes that an entry of the table counts in
  int64_t scratch_stride = 0;  // bytes from one scratch page to the next; 0 if the group never has any

  // The first page that the row at `position` reads.
  [[nodiscard]] int first_page(int position) const;
  // The most pages held at once on the way to `length`, by steps of at most `step_rows` rows.
  [[nodiscard]] int peak_pages(int length, int step_rows) const;
};

class CacheLayout {
 public:
  CacheLayout(std::vector<CachedLayer> layers, int max_length, int max_step_rows);

  [[nodiscard]] std::span<const CacheGroup> groups() const { return groups_; }
  [[nodiscard]] int64_t block_bytes() const { return block_bytes_; }
  [[nodiscard]] int scratch_blocks() const { return scratch_blocks_; }
  [[nodiscard]] int table_size() const { return groups_.back().table_offset + groups_.back().table_size; }
  [[nodiscard]] int64_t peak_blocks(int length, int step_rows) const;

  // `tables` is [sequence][table_size()].
  [[nodiscard]] PagedCache view(int layer, std::byte* blocks, const int32_t* tables) const;

 private:
  struct Part {
    int group;
    int64_t token_bytes_before;
  };

  void plan_scratch(CacheGroup& group, int max_step_rows);

  std::vector<CachedLayer> layers_;
  std::vector<Part> parts_;  // each layer's, of its group's pages
  std::vector<CacheGroup> groups_;
  int64_t block_bytes_ = 0;
  int scratch_blocks_ = 0;
};

}  // namespace ampflash
