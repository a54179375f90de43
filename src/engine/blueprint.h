#pragma once

#include <memory>

#include "engine/scheduler.h"
#include "engine/spec.h"

namespace ampflash {

// What all ranks are built from: a checked spec, its open checkpoints, and the limits and layout that follow from it.
struct Blueprint {
  explicit Blueprint(EngineSpec unchecked);

  // Gives up a little speed of prefill for the memory that its activations take.
  void shorten_chunks();

  EngineSpec spec;
  std::unique_ptr<Checkpoint> target_weights;
  std::unique_ptr<Checkpoint> drafter_weights;
  std::unique_ptr<Checkpoint> vision_weights;
  SchedulerLimits limits;
  int max_rows;  // of any pass
  CacheLayout layout;
};

}  // namespace ampflash
