#pragma once

#include <atomic>
#include <cstdint>

namespace ampflash {

// How far the latest engine's start has come. It serves only the log, so engines that start at once may share it.
struct StartProgress {
  std::atomic<int64_t> planned_bytes;  // of weights, on all ranks
  std::atomic<int64_t> loaded_bytes;
  std::atomic<int> measurements;  // those of autotuning that no earlier start had made

  void begin(int64_t weight_bytes) {
    planned_bytes = weight_bytes;
    loaded_bytes = 0;
    measurements = 0;
  }
};

inline StartProgress start_progress;

}  // namespace ampflash
