#pragma once

#include <cstddef>

#include "backend/backend.h"

namespace ampflash {

// A bump allocator over one buffer. Without a buffer, `take` returns null and only counts bytes, so that the code that
// builds a model can also measure how much memory the model needs.
class Arena {
 public:
  Arena() = default;
  explicit Arena(Buffer buffer, size_t capacity = SIZE_MAX) : buffer_(std::move(buffer)), capacity_(capacity) {}

  template <typename T>
  T* take(size_t count) {
    const size_t offset = used_;
    used_ += round_up(count * sizeof(T), kAlignment);
    if (used_ > capacity_) throw Error("the weights need more memory than was planned for them");
    return only_counts() ? nullptr : reinterpret_cast<T*>(buffer_.get() + offset);
  }

  [[nodiscard]] bool only_counts() const { return buffer_ == nullptr; }
  [[nodiscard]] std::byte* base() const { return buffer_.get(); }
  [[nodiscard]] size_t used() const { return used_; }

 private:
  static constexpr size_t kAlignment = 256;

  Buffer buffer_;
  // The most bytes that `take` may hand out. For weights, this is their planned size, which they can exceed if the
  // checkpoint's files have changed since the plan was made.
  size_t capacity_ = SIZE_MAX;
  size_t used_ = 0;
};

}  // namespace ampflash
