#pragma once

#include <span>
#include <vector>

#include "backend/mirrored.h"
#include "cache/sequence_pages.h"

namespace ampflash {

// The KV cache's page tables on the device, one for each sequence of the batch. The tables are large and rarely change,
// so the host keeps a copy and uploads only the changed entries.
class PageTables {
 public:
  PageTables(Backend& backend, Arena& arena, const CacheLayout& layout, int max_sequences);

  [[nodiscard]] const int32_t* device() const { return tables_.device(); }

  // Queues uploads of the entries that have changed. `slot` (0 or 1) picks the pinned buffer that they go through.
  void upload(int slot, std::span<const SequencePages* const> sequences);
  // Points every entry at the start of the cache's memory, and waits for the device. That lets the autotuner time a
  // forward pass without allocating any pages.
  void clear();

 private:
  void upload_range(int slot, size_t first, size_t end) const;

  Backend& backend_;
  const CacheLayout& layout_;
  std::vector<int32_t> on_device_;
  Mirrored<int32_t> tables_;
};

}  // namespace ampflash
