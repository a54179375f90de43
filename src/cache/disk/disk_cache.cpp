#include "cache/disk/disk_cache.h"

#include "core/errors.h"

namespace ampflash {
namespace {

// A file is reused only by an engine with the same `spec.identity` as its writer. This appends the KV cache's layout to
// that string, so that a page is never read into a block of another shape.
DiskCacheSpec with_layout(DiskCacheSpec spec, const CacheLayout& layout, size_t ranks) {
  spec.identity += concat(" ", ranks, " ", layout.block_bytes(), " ", layout.state().log_tokens);
  for (const CacheGroup& group : layout.groups()) spec.identity += concat(" ", group.window, " ", group.page_tokens);
  return spec;
}

}  // namespace

DiskCache::DiskCache(const DiskCacheSpec& spec, PageCache& cache, CacheMemory memory)
    : memory_(std::move(memory)),
      store_(with_layout(spec, cache.layout(), memory_.ranks.size()), cache.layout()),
      writer_(store_, cache, memory_),
      reader_(store_, cache, memory_) {}

DiskStats DiskCache::stats() const {
  DiskStats stats = store_.stats();
  stats.busy |= writer_.is_busy(false);
  return stats;
}

void DiskCache::poll_writes() {
  store_.forget_evicted();
  writer_.poll(false);
}

void DiskCache::flush() {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(10);
  writer_.end_pause();
  do {
    writer_.poll(true);
    if (store_.stats().busy) std::this_thread::sleep_for(std::chrono::microseconds(200));
  } while ((writer_.is_busy(true) || store_.stats().busy) && std::chrono::steady_clock::now() < deadline);
  writer_.cancel();
}

void DiskCache::clear() {
  writer_.cancel();
  store_.clear();
}

}  // namespace ampflash
