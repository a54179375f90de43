#include "cache/block_pool.h"

#include <algorithm>
#include <numeric>

#include "core/numbers.h"

namespace ampflash {

int64_t SequencePages::block_count() const {
  int64_t count = 0;
  for (const Run& run : groups) count += std::ssize(run.blocks);
  return count;
}

void SequencePages::write_table(const CacheLayout& layout, int32_t* table) const {
  for (size_t index = 0; index < groups.size(); ++index) {
    const CacheGroup& group = layout.groups()[index];
    int page = groups[index].first_page;
    for (const int32_t block : groups[index].blocks) table[group.table_offset + page++ % group.table_size] = block;
  }
}

BlockPool::BlockPool(const CacheLayout& layout, int blocks) : layout_(layout), total_(blocks), free_(blocks) {
  std::iota(free_.rbegin(), free_.rend(), 0);
}

bool BlockPool::can_grow(const SequencePages& pages, int length) const {
  int missing = 0;
  for (size_t index = 0; index < layout_.groups().size(); ++index) {
    const int held = pages.groups.empty() ? 0 : pages.groups[index].end_page();
    missing += std::max(0, ceil_div(length, layout_.groups()[index].page_tokens) - held);
  }
  return missing <= free_blocks();
}

void BlockPool::grow(SequencePages& pages, int length) {
  pages.groups.resize(layout_.groups().size());
  for (size_t index = 0; index < pages.groups.size(); ++index) {
    SequencePages::Run& run = pages.groups[index];
    while (run.end_page() * layout_.groups()[index].page_tokens < length) {
      run.blocks.push_back(free_.back());
      free_.pop_back();
    }
  }
}

void BlockPool::slide(SequencePages& pages, int position) {
  for (size_t index = 0; index < pages.groups.size(); ++index) {
    SequencePages::Run& run = pages.groups[index];
    for (; run.first_page < layout_.groups()[index].first_page(position) && !run.blocks.empty(); ++run.first_page) {
      free_.push_back(run.blocks.front());
      run.blocks.pop_front();
    }
  }
}

void BlockPool::release(SequencePages& pages) {
  for (const SequencePages::Run& run : pages.groups) free_.insert(free_.end(), run.blocks.begin(), run.blocks.end());
  pages.groups.clear();
}

}  // namespace ampflash
