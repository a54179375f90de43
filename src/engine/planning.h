#pragma once

#include <vector>

#include "engine/worker.h"

namespace ampflash {

struct Plan {
  std::vector<Footprint> footprints;  // of each rank
  MemoryPlan memory;
};

// Checks every tensor and plans the memory, but loads nothing.
Plan make_plan(const Blueprint& blueprint, const std::vector<Device>& devices);

}  // namespace ampflash
