#pragma once

#include <vector>

#include "runtime/model_runner.h"

namespace ampflash {

// The engine's validated settings and their memory plan. The constructor checks every tensor's name, shape and type,
// but loads nothing.
struct PlannedSpec : CheckedSpec {
  // If the requested context length does not fit, the plan first moves the vision encoder's weights to the host, and
  // then shortens the prefill chunks. A nonzero `card_bytes` plans for idle cards of that size instead of the real
  // ones.
  explicit PlannedSpec(EngineSpec unchecked, int64_t card_bytes = 0);

  std::vector<Footprint> footprints;  // of each rank
  MemoryPlan memory;

 private:
  void measure();
  void plan(const std::vector<Device>& devices, bool tower_on_host);
};

}  // namespace ampflash
