#pragma once

#include "backend/ranks.h"
#include "cache/disk/spec.h"
#include "cache/memory_plan.h"
#include "drafters/spec.h"
#include "models/vision.h"
#include "runtime/tuning.h"

namespace ampflash {

// python/ampflash/specs/engine.py explains the fields.
struct EngineSpec {
  TargetSpec target;
  DrafterSpec drafter;
  Placement placement;
  MemoryOptions memory;
  CacheCodec cache_codec = CacheCodec::kHalf;
  std::vector<int> unquantized_cache_layers;
  int max_num_seqs = 0;
  int max_num_batched_tokens = 0;
  double forced_acceptance = 0;
  AutotuneSpec autotune;
  std::optional<VisionSpec> vision;
  std::vector<std::string> token_texts;
  std::optional<DiskCacheSpec> disk_cache;

  [[nodiscard]] int wanted_context() const {
    return memory.max_model_len > 0 ? memory.max_model_len : target.max_positions;
  }
};

}  // namespace ampflash
