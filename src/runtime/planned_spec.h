#pragma once

#include <vector>

#include "runtime/model_runner.h"

namespace ampflash {

// The engine's validated settings and their memory plan. The constructor checks every tensor's name, shape and type,
// but loads nothing.
struct PlannedSpec : CheckedSpec {
  // If the requested context length does not fit, the plan first moves the vision tower's weights to the host, and then
  // shortens the prefill chunks. If `card_bytes` is nonzero, the plan is for imaginary idle cards with that much
  // memory, instead of the real cards.
  explicit PlannedSpec(EngineSpec unchecked, int64_t card_bytes = 0);

  std::vector<Footprint> footprints;  // one for each rank
  MemoryPlan memory;

 private:
  void measure();
  void plan(const std::vector<Device>& devices, bool tower_on_host);
};

}  // namespace ampflash
