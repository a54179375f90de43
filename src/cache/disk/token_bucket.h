#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

namespace ampflash {

// A limit on the average rate of writing. The allowance starts full, and holds at most two hours' worth of bytes.
class TokenBucket {
 public:
  using Clock = std::chrono::steady_clock;

  explicit TokenBucket(int64_t bytes_per_hour) : rate_(static_cast<double>(bytes_per_hour)) {}

  void refill(Clock::time_point now) {
    const std::chrono::duration<double, std::ratio<3600>> hours = now - std::exchange(refilled_, now);
    allowance_ = std::min(allowance_ + hours.count() * rate_, kBurstHours * rate_);
  }
  [[nodiscard]] bool allows(int64_t bytes) const { return static_cast<double>(bytes) <= allowance_; }
  void take(int64_t bytes) { allowance_ = std::max(0.0, allowance_ - static_cast<double>(bytes)); }

 private:
  static constexpr double kBurstHours = 2;

  double rate_;
  double allowance_ = kBurstHours * rate_;
  Clock::time_point refilled_ = Clock::now();
};

}  // namespace ampflash
