#pragma once

#include <vector>

#include "engine/worker.h"

namespace ampflash {

struct Plan {
  std::vector<Footprint> footprints;  // of each rank
  MemoryPlan memory;
};

// Checks every tensor and plans the memory, but loads nothing. Where memory is short, it moves the vision tower to
// the host, and then shortens the blueprint's chunks.
Plan make_plan(Blueprint& blueprint, const std::vector<Device>& devices);

}  // namespace ampflash
