#pragma once

#include <atomic>
#include <cstdint>

namespace ampflash {

// The progress of an engine's start-up, for the log. There is one global instance, so engines that start at the same
// time mix their counts, which harms only the log.
struct StartProgress {
  std::atomic<int64_t> planned_bytes;  // of weights, on all ranks
  std::atomic<int64_t> loaded_bytes;
  std::atomic<int> measurements;  // autotuning's measurements so far, not counting those saved by an earlier start

  void begin(int64_t weight_bytes) {
    planned_bytes = weight_bytes;
    loaded_bytes = 0;
    measurements = 0;
  }
};

inline StartProgress start_progress;

}  // namespace ampflash
