#pragma once

#include <array>

#include "backend/arena.h"

namespace ampflash {

// An array on the device, with two copies (slots) in pinned host memory. With two slots, the host can prepare the next
// decoding round while the current round's uploads and downloads are still running.
template <typename T>
class Mirrored {
 public:
  // `device` is null if it comes from an arena that only counts bytes. No staging memory is allocated then.
  Mirrored(Backend& backend, T* device, size_t count) : backend_(backend), device_(device) {
    if (device == nullptr) return;
    for (Buffer& slot : slots_) slot = backend.allocate_staging(count * sizeof(T));
  }
  Mirrored(Backend& backend, Arena& arena, size_t count = 1) : Mirrored(backend, arena.take<T>(count), count) {}

  [[nodiscard]] T* device() const { return device_; }
  [[nodiscard]] T* host(int slot) const { return reinterpret_cast<T*>(slots_[slot].get()); }

  void upload(int slot, size_t first, size_t count) const {
    if (count > 0) backend_.copy(device_ + first, host(slot) + first, count * sizeof(T));
  }
  void download(int slot, size_t bytes) const { backend_.copy(host(slot), device_, bytes); }

 private:
  Backend& backend_;
  T* device_;
  std::array<Buffer, 2> slots_;
};

}  // namespace ampflash
