#include "cache/page_tables.h"

#include <algorithm>
#include <utility>

namespace ampflash {
namespace {

// Two changed page table entries that are closer together than this go in one upload, along with the entries between
// them. Sending this many extra entries costs about as much as starting another copy.
constexpr size_t kEntriesPerCopy = 4096;

}  // namespace

PageTables::PageTables(Backend& backend, Arena& arena, const CacheLayout& layout, int max_sequences)
    : backend_(backend),
      layout_(layout),
      on_device_(size_t{1} * max_sequences * layout.table_size()),
      tables_(backend, arena, on_device_.size()) {
  if (!arena.only_counts()) clear();
}

void PageTables::upload(int slot, std::span<const SequencePages* const> sequences) {
  std::vector<size_t> changed;
  for (size_t index = 0; index < sequences.size(); ++index) {
    sequences[index]->for_each_entry(layout_, [&](int at, int32_t entry) {
      const size_t place = index * layout_.table_size() + at;
      if (std::exchange(on_device_[place], entry) != entry) changed.push_back(place);
    });
  }
  // A sliding layer's page table is a ring buffer, so its entries may have been visited out of index order.
  std::ranges::sort(changed);
  for (size_t first = 0, last = 0; last < changed.size(); ++last) {
    if (last + 1 < changed.size() && changed[last + 1] - changed[last] < kEntriesPerCopy) continue;
    upload_range(slot, changed[first], changed[last] + 1);
    first = last + 1;
  }
}

void PageTables::clear() {
  std::ranges::fill(on_device_, 0);
  upload_range(0, 0, on_device_.size());
  backend_.synchronize();
}

void PageTables::upload_range(int slot, size_t first, size_t end) const {
  std::copy_n(&on_device_[first], end - first, tables_.host(slot) + first);
  tables_.upload(slot, first, end - first);
}

}  // namespace ampflash
