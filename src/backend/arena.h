#pragma once

#include <cstddef>

#include "backend/backend.h"

namespace ampflash {

// Hands out pieces of one allocation. Without one it hands out null and only counts, so the code that builds a model
// also tells what the model will take.
class Arena {
 public:
  Arena() = default;
  explicit Arena(Buffer buffer) : buffer_(std::move(buffer)) {}

  template <typename T>
  T* take(size_t count) {
    const size_t offset = used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    return only_counts() ? nullptr : reinterpret_cast<T*>(buffer_.get() + offset);
  }

  [[nodiscard]] bool only_counts() const { return buffer_ == nullptr; }
  [[nodiscard]] std::byte* base() const { return buffer_.get(); }
  [[nodiscard]] size_t used() const { return used_; }

 private:
  static constexpr size_t kAlignment = 256;

  Buffer buffer_{nullptr, nullptr};
  size_t used_ = 0;
};

template <typename T>
struct Mirrored {
  T* host = nullptr;
  T* device = nullptr;
};

// Small arrays laid out alike on the host and the device, so that one copy moves all of them.
class Mirror {
 public:
  Mirror() = default;
  Mirror(Backend& backend, size_t bytes) : host_(backend.allocate_staging(bytes)), device_(backend.allocate(bytes)) {}

  template <typename T>
  Mirrored<T> take(size_t count) {
    return {host_.take<T>(count), device_.take<T>(count)};
  }

  // Copies everything that lies before `host_end`.
  void upload(Backend& backend, const void* host_end) const {
    backend.copy(device_.base(), host_.base(), static_cast<const std::byte*>(host_end) - host_.base());
  }
  void download(Backend& backend, const void* host_end) const {
    backend.copy(host_.base(), device_.base(), static_cast<const std::byte*>(host_end) - host_.base());
  }

  [[nodiscard]] size_t used() const { return device_.used(); }

 private:
  Arena host_;
  Arena device_;
};

}  // namespace ampflash
