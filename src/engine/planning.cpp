#include "engine/planning.h"

#include <algorithm>

#include "backend/cuda_backend.h"

namespace ampflash {

Plan make_plan(const Blueprint& blueprint, const std::vector<Device>& devices) {
  const auto ranks = static_cast<int>(blueprint.spec.placement.devices.size());
  Plan plan;
  MemoryNeeds needs{.max_positions = blueprint.spec.target.max_positions,
                    .max_running = blueprint.limits.max_running,
                    .lookahead = blueprint.limits.lookahead,
                    .step_rows = blueprint.limits.min_chunk};
  for (int rank = 0; rank < ranks; ++rank) {
    const Footprint& footprint = plan.footprints.emplace_back(Worker::measure(blueprint, {rank, ranks}));
    needs.weight_bytes = std::max(needs.weight_bytes, static_cast<int64_t>(footprint.weights));
    for (const Device& device : devices) {
      const size_t workspace = device.is_host ? 0 : cuda_workspace_bytes(footprint.workload, device.multiprocessors);
      const size_t bytes = footprint.activations + footprint.inputs + footprint.outputs + workspace;
      needs.activation_bytes = std::max(needs.activation_bytes, static_cast<int64_t>(bytes));
    }
  }
  plan.memory = plan_memory(devices, blueprint.spec.memory, needs, blueprint.layout);
  plan.memory.round_weight_bytes = static_cast<int64_t>(plan.footprints.front().round_weights);
  return plan;
}

}  // namespace ampflash
