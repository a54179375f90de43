#pragma once

#include <bit>
#include <cstdint>

#include "core/numbers.h"

namespace ampflash::cuda {

// Divides non-negative ints by a fixed value. It uses a multiplication and a shift, because the GPU has no instruction
// for integer division.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int value)
      : value_(value),
        shift_(std::bit_width(static_cast<uint32_t>(value - 1))),
        multiplier_(static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), value))) {}

  [[nodiscard]] AMPFLASH_HOST_DEVICE int value() const { return value_; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int divide(int x) const {
    const uint32_t twice = 2 * static_cast<uint32_t>(x);
#ifdef __CUDA_ARCH__
    return static_cast<int>(__umulhi(twice, multiplier_) >> shift_);
#else
    return static_cast<int>(uint64_t{twice} * multiplier_ >> (32 + shift_));
#endif
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int remainder(int x) const { return x - divide(x) * value_; }

 private:
  int value_ = 1;
  uint32_t shift_ = 0;
  uint32_t multiplier_ = 1;
};

}  // namespace ampflash::cuda
