// Gives sequences their pages. What is only cached makes way for them: to the host while that has room, then for good.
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

  // Gives a sequence the pages of a match, which may be empty. It needs an available block for each page that has no
  // users, and for each that it must copy.
  SequencePages resume(Match match);

  [[nodiscard]] int missing_blocks(const SequencePages& pages, int length) const;
  [[nodiscard]] bool can_grow(const SequencePages& pages, int length) const {
    return missing_blocks(pages, length) <= pool_.available_blocks();
  }
  // Makes room for positions below `length`, which can_grow must have allowed.
  void grow(SequencePages& pages, int length);
  // The same for a chunk of a prompt, but only the windows behind the `lasting` lengths take blocks. The last of these
  // is the chunk's end. Does nothing and returns false if they do not fit beside the scratch blocks.
  bool grow_with_scratch(SequencePages& pages, std::span<const int> lasting);

  // Gives back the pages that no row from `position` on will read.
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
