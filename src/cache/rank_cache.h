#pragma once

#include "backend/backend.h"
#include "cache/memory_plan.h"

namespace ampflash {

// What must be copied before a step runs.
struct CacheMoves {};

// The memory of one rank's cache.
class RankCache {
 public:
  RankCache() = default;
  RankCache(Backend& backend, const MemoryPlan& plan) : blocks_(backend.allocate(plan.cache_bytes)) {}

  [[nodiscard]] std::byte* blocks() const { return blocks_.get(); }

  // Queues the copies.
  void apply(const CacheMoves& /*moves*/) {}

 private:
  Buffer blocks_{nullptr, nullptr};
};

}  // namespace ampflash
