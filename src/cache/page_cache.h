// Allocates KV cache pages to sequences. When the card is full, cached prefixes move to host memory. When host memory
// is full too, prefixes are evicted.
#pragma once

#include <span>

#include "cache/memory_plan.h"
#include "cache/prefix_index.h"

namespace ampflash {

class PageCache {
 public:
  PageCache(const CacheLayout& layout, const MemoryPlan& plan);

  [[nodiscard]] const CacheLayout& layout() const { return layout_; }
  [[nodiscard]] const BlockPool& pool() const { return pool_; }
  [[nodiscard]] PrefixIndex& prefixes() { return prefixes_; }
  [[nodiscard]] const PrefixIndex& prefixes() const { return prefixes_; }

  // Gives a new sequence the pages of the cached prefix in `match`, if any. They are shared, except those that the
  // sequence will write to, which are copied: the last page of each group of layers, and the recurrent state. The
  // caller must have checked that the pool has enough available blocks.
  SequencePages resume(Match match);
  // Call after putting a running sequence's recurrent state in the prefix cache. The sequence will overwrite its state,
  // so this gives it a copy. If the card and the host have no room for both, the cached prefix is evicted and the
  // sequence keeps the original.
  void unshare_state(SequencePages& pages);
  // Makes room for a prefix that is read from disk: allocates a page for each null entry of `pages`, and keeps all of
  // the pages on the card until `release`. The caller must have checked that the pool has enough available blocks.
  void fill(SequencePages& pages);

  [[nodiscard]] int missing_blocks(const SequencePages& pages, int length) const;
  [[nodiscard]] bool can_grow(const SequencePages& pages, int length) const {
    return missing_blocks(pages, length) <= pool_.available_blocks();
  }
  // Allocates pages until the sequence can hold `length` tokens. Check `can_grow` first.
  void grow(SequencePages& pages, int length);
  // Like `grow`, for a prefill chunk, but saves memory in sliding-window layers. `lasting` lists the sequence lengths
  // from which this or a later request must be able to continue; the last is the chunk's end. Only tokens in the
  // sliding windows that end at those lengths get ordinary pages. The chunk's other tokens get temporary scratch pages
  // (see layout.h). Returns false, and changes nothing, if the pages do not fit.
  bool grow_with_scratch(SequencePages& pages, std::span<const int> lasting);

  // Releases the pages that have left the sliding window of the token at `position`.
  void slide(SequencePages& pages, int position);
  void release(SequencePages& pages);

  CacheMoves take_moves() { return pool_.take_moves(); }

 private:
  bool evict();
  void make_room();
  PageRef new_page();
  void use(Page& page);
  PageRef make_writable(PageRef page);

  const CacheLayout& layout_;
  BlockPool pool_;
  PrefixIndex prefixes_;
};

}  // namespace ampflash
