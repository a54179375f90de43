#pragma once

#include <memory>

#include "models/vision_tower.h"
#include "runtime/checked_spec.h"

namespace ampflash {

// One rank's share of the target, the drafter and the vision tower.
struct LoadedModels {
  // The tower's matrices go to `tower_weights`, which may be host memory. All other weights go to `weights`.
  LoadedModels(const CheckedSpec& checked, Rank& rank, Arena& weights, Arena& tower_weights, bool tower_on_host,
               Scratch& scratch, int threads);

  // The target's decoder, followed by the drafter's if it has one.
  [[nodiscard]] std::vector<const Decoder*> decoders() const;

  std::unique_ptr<Target> target;
  std::unique_ptr<Drafter> drafter;
  std::unique_ptr<VisionTower> tower;  // null for a model that serves only text
};

}  // namespace ampflash
