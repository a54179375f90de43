// The device allocator of sleep mode. A buffer's physical memory can be given back to the system while its addresses
// stay reserved. So the pointers that the models hold are valid again once the memory is reclaimed.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"

namespace ampflash {

using ByteRange = std::span<std::byte>;

// A device's virtual memory calls. Sizes are multiples of `page_bytes`.
class VirtualMemory : NoCopy {
 public:
  virtual ~VirtualMemory() = default;

  [[nodiscard]] virtual size_t page_bytes() const = 0;
  virtual ByteRange reserve(size_t bytes) = 0;
  virtual void unreserve(ByteRange range) noexcept = 0;
  // Backs a reserved range with physical memory. Returns false if too little is free.
  [[nodiscard]] virtual bool map(ByteRange range) = 0;
  virtual void unmap(ByteRange range) noexcept = 0;
};

std::unique_ptr<VirtualMemory> card_virtual_memory(int card);
// As on a card, an unmapped range loses its contents, and any access to it faults.
std::unique_ptr<VirtualMemory> host_virtual_memory();

// Create it with std::make_shared: its buffers keep it alive. Only one thread may use it at a time.
class ReleasableMemory : public std::enable_shared_from_this<ReleasableMemory> {
 public:
  explicit ReleasableMemory(std::unique_ptr<VirtualMemory> device) : device_(std::move(device)) {}

  Buffer allocate(size_t bytes);
  // The live buffers, each rounded up to whole pages.
  [[nodiscard]] const std::vector<ByteRange>& buffers() const { return buffers_; }

  // Frees the physical memory of all buffers, whose contents are lost.
  void release();
  // Undoes `release`, but leaves the contents undefined. If too little memory is free, takes none and returns false.
  [[nodiscard]] bool reclaim();

 private:
  void free(ByteRange buffer);

  std::unique_ptr<VirtualMemory> device_;
  std::vector<ByteRange> buffers_;
  size_t mapped_ = 0;  // how many of `buffers_`, from the first, have physical memory
};

}  // namespace ampflash
