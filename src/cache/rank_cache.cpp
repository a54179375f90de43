#include "cache/rank_cache.h"

#include <algorithm>

namespace ampflash {
namespace {

// The cache's host memory is allocated in slabs of this size. Pinning a slab delays a step by about 10 ms.
constexpr int64_t kSlabBytes = 32 << 20;

}  // namespace

RankCache::RankCache(Backend& backend, const MemoryPlan& plan)
    : backend_(&backend),
      blocks_(backend.allocate(plan.cache_bytes)),
      block_bytes_(plan.cache_bytes / plan.blocks),
      host_blocks_(plan.host_blocks),
      slab_blocks_(std::max<int64_t>(1, kSlabBytes / block_bytes_)) {}

void RankCache::prepare(const CacheMoves& moves) {
  for (int64_t taken = std::ssize(slabs_) * slab_blocks_; taken < moves.host_blocks; taken += slab_blocks_) {
    slabs_.push_back(backend_->allocate_host(std::min(slab_blocks_, host_blocks_ - taken) * block_bytes_));
  }
}

void RankCache::apply(const CacheMoves& moves) {
  prepare(moves);
  for (const auto& [from, to] : moves.copies) backend_->copy(address(to), address(from), block_bytes_);
}

std::byte* RankCache::address(Place place) const {
  if (!place.on_host) return blocks_.get() + place.block * block_bytes_;
  return slabs_[place.block / slab_blocks_].get() + place.block % slab_blocks_ * block_bytes_;
}

}  // namespace ampflash
