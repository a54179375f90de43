#include "runtime/planned_spec.h"

#include <algorithm>

#include "backend/cuda_backend.h"

namespace ampflash {

PlannedSpec::PlannedSpec(EngineSpec unchecked, int64_t card_bytes) : CheckedSpec(std::move(unchecked)) {
  const std::vector<Device> devices =
      card_bytes > 0 ? std::vector(ranks(), idle_rtx_3090(card_bytes)) : describe_devices(spec.placement.devices);
  measure();
  for (const bool tower_on_host : {false, true}) {
    if (tower_on_host && !spec.vision) break;
    try {
      plan(devices, tower_on_host);
      if (memory.max_model_len == spec.wanted_context()) return;
    } catch (const Error&) {
      // The next attempt needs less device memory. If the last attempt, after this loop, fails too, its error tells the
      // user how much memory is needed.
      continue;
    }
  }
  // Last attempt: shorten the prefill chunks. Prefill gets a little slower, but its smaller activations leave more room
  // for the KV cache.
  constexpr int kShortChunk = 1024;
  limits.max_chunk = std::clamp(kShortChunk, limits.min_chunk, limits.max_chunk);
  measure();
  plan(devices, true);
}

void PlannedSpec::measure() {
  footprints.resize(ranks());
  for (int rank = 0; rank < ranks(); ++rank) footprints[rank] = ModelRunner::measure(*this, {rank, ranks()});
}

void PlannedSpec::plan(const std::vector<Device>& devices, bool tower_on_host) {
  MemoryNeeds needs{.max_positions = spec.target.max_positions,
                    .max_running = limits.max_running,
                    .lookahead = limits.lookahead,
                    .step_rows = limits.min_chunk};
  for (const Footprint& footprint : footprints) {
    const size_t weights = footprint.weights + (tower_on_host ? 0 : footprint.tower);
    needs.weight_bytes = std::max(needs.weight_bytes, static_cast<int64_t>(weights));
    for (const Device& device : devices) {
      const size_t workspace = device.is_host ? 0 : cuda_workspace_bytes(footprint.workload, device.multiprocessors);
      needs.activation_bytes =
          std::max(needs.activation_bytes, static_cast<int64_t>(footprint.activations + workspace));
    }
  }
  memory = plan_memory(devices, spec.memory, needs, layout);
  const Footprint& first = footprints.front();
  memory.host_weight_bytes = tower_on_host ? static_cast<int64_t>(first.tower) : 0;
  memory.max_chunk = limits.max_chunk;
  memory.round_weight_bytes = static_cast<int64_t>(first.target_round_bytes + first.drafter_round_bytes);
}

}  // namespace ampflash
