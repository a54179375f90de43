#include "backend/releasable_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace ampflash {
namespace {

class HostVirtualMemory final : public VirtualMemory {
 public:
  [[nodiscard]] size_t page_bytes() const override { return sysconf(_SC_PAGESIZE); }

  ByteRange reserve(size_t bytes) override {
    void* data = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw Error(concat("the system refused ", bytes, " bytes of address space"));
    return {static_cast<std::byte*>(data), bytes};
  }
  void unreserve(ByteRange range) noexcept override { munmap(range.data(), range.size()); }

  bool map(ByteRange range) override { return mprotect(range.data(), range.size(), PROT_READ | PROT_WRITE) == 0; }
  void unmap(ByteRange range) noexcept override {
    madvise(range.data(), range.size(), MADV_DONTNEED);
    mprotect(range.data(), range.size(), PROT_NONE);
  }
};

}  // namespace

std::unique_ptr<VirtualMemory> host_virtual_memory() { return std::make_unique<HostVirtualMemory>(); }

Buffer ReleasableMemory::allocate(size_t bytes) {
  if (bytes == 0) return {};
  if (mapped_ < buffers_.size()) throw std::logic_error("device memory was allocated during sleep");
  const ByteRange range = buffers_.emplace_back(device_->reserve(round_up(bytes, device_->page_bytes())));
  Buffer buffer(range.data(), [self = shared_from_this(), range](std::byte*) { self->free(range); });
  if (!device_->map(range)) {
    throw Error(concat("the device has too little memory for a planned buffer of ", bytes >> 20,
                       " MiB; another program may have taken it since"));
  }
  ++mapped_;
  return buffer;
}

void ReleasableMemory::release() {
  while (mapped_ > 0) device_->unmap(buffers_[--mapped_]);
}

bool ReleasableMemory::reclaim() {
  while (mapped_ < buffers_.size() && device_->map(buffers_[mapped_])) ++mapped_;
  if (mapped_ == buffers_.size()) return true;
  release();
  return false;
}

void ReleasableMemory::free(ByteRange buffer) {
  const auto entry = std::ranges::find(buffers_, buffer.data(), &ByteRange::data);
  if (static_cast<size_t>(entry - buffers_.begin()) < mapped_) {
    device_->unmap(buffer);
    --mapped_;
  }
  device_->unreserve(buffer);
  buffers_.erase(entry);
}

}  // namespace ampflash
