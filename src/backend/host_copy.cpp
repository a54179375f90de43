#include "backend/host_copy.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>

#include "core/thread_pool.h"

namespace ampflash {
namespace {

constexpr size_t kChunkBytes = 8 << 20;
// One thread's memcpy is several times slower than PCIe. This many keep the link busy.
constexpr int kMostThreads = 8;

// Maps the memory directly, so that freeing it returns it to the system at once.
Buffer map_pages(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw Error(concat("the system refused ", bytes >> 20, " MiB of host memory"));
  madvise(data, bytes, MADV_HUGEPAGE);  // with small pages, page faults take longer than the copy
  return {static_cast<std::byte*>(data), [bytes](std::byte* pointer) { munmap(pointer, bytes); }};
}

}  // namespace

HostCopy::HostCopy(Backend& backend, const std::vector<ByteRange>& ranges, int threads) {
  for (const ByteRange range : ranges) {
    for (size_t first = 0; first < range.size(); first += kChunkBytes)
      chunks_.push_back({range.subspan(first, std::min(kChunkBytes, range.size() - first)), bytes_ + first});
    bytes_ += range.size();
  }
  if (bytes_ > 0) host_ = map_pages(bytes_);
  transfer(backend, threads, Direction::kToHost);
}

// Each thread passes its chunks through a small pinned buffer of its own.
void HostCopy::transfer(Backend& backend, int threads, Direction direction) const {
  if (chunks_.empty()) return;
  ThreadPool pool(std::min({threads, kMostThreads, static_cast<int>(chunks_.size())}));
  const Buffer staging = backend.allocate_host(pool.size() * kChunkBytes);
  std::atomic<size_t> next = 0;
  pool.on_each_thread([&](int thread) {
    std::byte* pinned = staging.get() + thread * kChunkBytes;
    for (size_t index = next++; index < chunks_.size(); index = next++) {
      const auto [device, offset] = chunks_[index];
      if (direction == Direction::kToHost) {
        backend.copy_now(pinned, device.data(), device.size());
        std::memcpy(host_.get() + offset, pinned, device.size());
      } else {
        std::memcpy(pinned, host_.get() + offset, device.size());
        backend.copy_now(device.data(), pinned, device.size());
      }
    }
  });
}

}  // namespace ampflash
