#include "engine/planning.h"

#include <algorithm>

#include "backend/cuda_backend.h"

namespace ampflash {

namespace {

std::vector<Footprint> measure(const Blueprint& blueprint) {
  const auto ranks = static_cast<int>(blueprint.spec.placement.devices.size());
  std::vector<Footprint> footprints(ranks);
  for (int rank = 0; rank < ranks; ++rank) footprints[rank] = Worker::measure(blueprint, {rank, ranks});
  return footprints;
}

Plan plan_for(const Blueprint& blueprint, const std::vector<Device>& devices, const std::vector<Footprint>& footprints,
              bool tower_on_host) {
  MemoryNeeds needs{.max_positions = blueprint.spec.target.max_positions,
                    .max_running = blueprint.limits.max_running,
                    .lookahead = blueprint.limits.lookahead,
                    .step_rows = blueprint.limits.min_chunk};
  for (const Footprint& footprint : footprints) {
    const size_t weights = footprint.weights + (tower_on_host ? 0 : footprint.tower);
    needs.weight_bytes = std::max(needs.weight_bytes, static_cast<int64_t>(weights));
    for (const Device& device : devices) {
      const size_t workspace = device.is_host ? 0 : cuda_workspace_bytes(footprint.workload, device.multiprocessors);
      const size_t bytes = footprint.activations + footprint.inputs + footprint.outputs + workspace;
      needs.activation_bytes = std::max(needs.activation_bytes, static_cast<int64_t>(bytes));
    }
  }
  Plan plan{footprints, plan_memory(devices, blueprint.spec.memory, needs, blueprint.layout)};
  plan.memory.host_weight_bytes = tower_on_host ? static_cast<int64_t>(footprints.front().tower) : 0;
  plan.memory.max_chunk = blueprint.limits.max_chunk;
  plan.memory.round_weight_bytes = static_cast<int64_t>(plan.footprints.front().round_weights);
  return plan;
}

}  // namespace

Plan make_plan(Blueprint& blueprint, const std::vector<Device>& devices) {
  const EngineSpec& spec = blueprint.spec;
  const int wanted = spec.wanted_context();
  const std::vector<Footprint> footprints = measure(blueprint);
  for (const bool tower_on_host : {false, true}) {
    if (tower_on_host && !spec.vision) break;
    try {
      Plan plan = plan_for(blueprint, devices, footprints, tower_on_host);
      if (plan.memory.max_model_len == wanted) return plan;
    } catch (const Error&) {
      continue;  // the thriftiest plan gives the reason
    }
  }
  blueprint.shorten_chunks();
  return plan_for(blueprint, devices, measure(blueprint), true);
}

}  // namespace ampflash
