#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "cache/block_pool.h"
#include "cache/layout.h"

namespace ampflash {

// The pages of one sequence, or of a prefix of one: for each group, a run of consecutive pages.
struct SequencePages {
  struct Run {
    int first_page = 0;
    std::deque<PageRef> pages;  // null: it lies in the scratch blocks, and will not outlive its chunk

    [[nodiscard]] int end_page() const { return first_page + static_cast<int>(pages.size()); }
  };
  std::vector<Run> groups;
  int first_scratch_block = 0;

  // Whether the windows go back far enough for the row at `position`.
  [[nodiscard]] bool reach_back_to(const CacheLayout& layout, int position) const;
  // The pages below position `end` that rows from `first` on would read, as far back as they are here.
  [[nodiscard]] SequencePages part(const CacheLayout& layout, int first, int end) const;
  // `table` has layout.table_size() entries.
  void write_table(const CacheLayout& layout, int32_t* table) const;
};

}  // namespace ampflash
