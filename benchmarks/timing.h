// Timers for the benchmarks that are written in C++.
#pragma once

#include <algorithm>
#include <chrono>
#include <vector>

#include "backend/backend.h"

namespace ampflash {

// The median of several repeats, in microseconds.
inline double time_of(Backend& backend, const std::function<void()>& body) {
  constexpr int kBodiesAtOnce = 4;
  std::vector<double> times;
  for (int repeat = 0; repeat < 8; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kBodiesAtOnce; ++i) body();
    backend.synchronize();
    const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
    times.push_back(elapsed.count() / kBodiesAtOnce);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

inline double replayed_time_of(Backend& backend, const std::function<void()>& body) {
  backend.forget_graphs();
  return time_of(backend, [&] { backend.replay({}, body); });
}

// Measures memory bandwidth. The copies are not put in a CUDA graph, which would run them on the slower copy engines.
inline double copied_bytes_per_microsecond(Backend& backend) {
  constexpr size_t kBytes = 1UL << 30;
  constexpr int kRepeats = 8;
  const Buffer buffer = backend.allocate(2 * kBytes);
  const auto copies = [&] {
    for (int i = 0; i < kRepeats; ++i) backend.copy(buffer.get(), buffer.get() + kBytes, kBytes);
  };
  return 2 * kBytes * kRepeats / time_of(backend, copies);
}

}  // namespace ampflash
