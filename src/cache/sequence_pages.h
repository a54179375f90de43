#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>
#include <vector>

#include "cache/block_pool.h"
#include "cache/layout.h"

namespace ampflash {

// The KV cache pages of a sequence or prefix. Layers with the same attention window form a group, and each group has
// one Run of consecutive pages.
struct SequencePages {
  struct Run {
    int first_page = 0;
    // A null entry is a scratch page (see layout.h), needed only during the current prefill chunk. Scratch pages are
    // stored in the KV cache blocks from `first_scratch_block` on.
    std::deque<PageRef> pages;

    [[nodiscard]] int end_page() const { return first_page + static_cast<int>(pages.size()); }
  };
  // The recurrent layers' state (see layout.h). Its matrices S include the first `length` tokens, and its log holds all
  // later ones. The state is updated in place, so a running sequence never shares these pages.
  struct State {
    int length = 0;
    std::vector<PageRef> pages;
  };
  std::vector<Run> groups;
  State state;
  int first_scratch_block = 0;

  // Whether the sequence can continue from `position`. False if a sliding-window page needed there has been released,
  // or the recurrent state has advanced past it.
  [[nodiscard]] bool reach_back_to(const CacheLayout& layout, int position) const;
  // Whether a sequence can continue from these pages at every position at which it can from `other`. Positions past
  // the end of either are ignored.
  [[nodiscard]] bool reach_as_far_back_as(const SequencePages& other) const;
  // The pages needed to continue the sequence from any position in [first, end]. That leaves out the pages wholly at or
  // after position `end`, and the sliding-window pages before the window of the token at `first`.
  [[nodiscard]] SequencePages part(const CacheLayout& layout, int first, int end) const;

  template <typename Visit>
  void for_each_page(const Visit& visit) {
    for (Run& run : groups) std::ranges::for_each(run.pages, visit);
    std::ranges::for_each(state.pages, visit);
  }
  template <typename Visit>
  void for_each_page(const Visit& visit) const {
    for (const Run& run : groups) std::ranges::for_each(run.pages, visit);
    std::ranges::for_each(state.pages, visit);
  }

  // Calls `visit(index, entry)` for each page, where the sequence's page table must have table[index] = entry.
  template <typename Visit>
  void for_each_entry(const CacheLayout& layout, const Visit& visit) const {
    for (size_t index = 0; index < groups.size(); ++index) {
      const CacheGroup& group = layout.groups()[index];
      const int64_t block_units = layout.block_bytes() / group.table_unit;
      int number = groups[index].first_page;
      int scratch_pages = 0;
      for (const PageRef& page : groups[index].pages) {
        const int64_t entry =
            page ? page->place.block * block_units
                 : first_scratch_block * block_units + scratch_pages++ * group.scratch_stride / group.table_unit;
        visit(group.table_offset + number++ % group.table_size, static_cast<int32_t>(entry));
      }
    }
    for (int at = layout.state().table_offset; const PageRef& page : state.pages) visit(at++, page->place.block);
  }
};

}  // namespace ampflash
