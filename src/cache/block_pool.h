#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "cache/layout.h"

namespace ampflash {

// The blocks that one sequence holds: for each group, a run of consecutive pages.
struct SequencePages {
  struct Run {
    int first_page = 0;
    std::deque<int32_t> blocks;

    [[nodiscard]] int end_page() const { return first_page + static_cast<int>(blocks.size()); }
  };
  std::vector<Run> groups;

  [[nodiscard]] int64_t block_count() const;
  // `table` has layout.table_size() entries.
  void write_table(const CacheLayout& layout, int32_t* table) const;
};

class BlockPool {
 public:
  BlockPool(const CacheLayout& layout, int blocks);

  [[nodiscard]] const CacheLayout& layout() const { return layout_; }
  [[nodiscard]] int total_blocks() const { return total_; }
  [[nodiscard]] int free_blocks() const { return static_cast<int>(free_.size()); }

  [[nodiscard]] bool can_grow(const SequencePages& pages, int length) const;
  // Makes room for positions below `length`, which can_grow must have allowed.
  void grow(SequencePages& pages, int length);
  // Gives back the pages that no row from `position` on will read.
  void slide(SequencePages& pages, int position);
  void release(SequencePages& pages);

 private:
  const CacheLayout& layout_;
  int total_;
  std::vector<int32_t> free_;
};

}  // namespace ampflash
