// The first stage of start-up, which validates the engine's settings. PlannedSpec then plans memory, and a ModelRunner
// loads each rank's weights.
#pragma once

#include <memory>

#include "runtime/spec.h"
#include "scheduler/scheduler.h"

namespace ampflash {

// Validated engine settings, with the opened checkpoints and the limits that follow from them.
struct CheckedSpec : NoCopy {
  explicit CheckedSpec(EngineSpec unchecked);

  [[nodiscard]] int ranks() const { return static_cast<int>(spec.placement.devices.size()); }
  // The most tokens in any forward pass, in prefill or decoding.
  [[nodiscard]] int max_rows() const { return std::max(limits.max_chunk, kMaxLogitRows); }

  EngineSpec spec;
  DrafterDescription drafter;
  std::unique_ptr<Checkpoint> target_weights;
  std::unique_ptr<Checkpoint> drafter_weights;
  std::unique_ptr<Checkpoint> vision_weights;
  SchedulerLimits limits;
  CacheLayout layout;
};

}  // namespace ampflash
