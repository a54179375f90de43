#pragma once

#include <vector>

#include "backend/backend.h"
#include "cache/memory_plan.h"
#include "cache/moves.h"

namespace ampflash {

// The memory of one rank's KV cache. Card memory is allocated at start-up, and host memory when it is first needed.
class RankCache {
 public:
  RankCache() = default;
  RankCache(Backend& backend, const MemoryPlan& plan);

  [[nodiscard]] std::byte* blocks() const { return blocks_.get(); }
  [[nodiscard]] int64_t block_bytes() const { return block_bytes_; }
  [[nodiscard]] std::byte* address(Place place) const;
  [[nodiscard]] Backend& backend() const { return *backend_; }

  // Allocates the pinned host memory that `moves` will copy KV blocks to. Pinning may wait for all work on every card,
  // which would deadlock with a collective that waits for this rank. So no rank may start a collective until all ranks
  // have returned from this call.
  void prepare(const CacheMoves& moves);
  // Queues the block copies that `moves` lists.
  void apply(const CacheMoves& moves);

 private:
  Backend* backend_ = nullptr;
  Buffer blocks_;
  int64_t block_bytes_ = 1;
  int64_t host_blocks_ = 0;
  int64_t slab_blocks_ = 1;
  std::vector<Buffer> slabs_;
};

}  // namespace ampflash
