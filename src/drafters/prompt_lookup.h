#pragma once

#include "drafters/drafter.h"

namespace ampflash {

struct PromptLookupSpec {
  int depth = 0;
  int min_match = 0;
  int max_match = 0;

  [[nodiscard]] DrafterDescription describe(const TargetSpec& target, int ranks, CacheCodec codec) const;
  // Returns the base Drafter, which does nothing: prompt lookup runs on the host, in the scheduler.
  static std::unique_ptr<Drafter> load(const ModelSource&, const Target&) { return std::make_unique<Drafter>(); }
};

void check_match_lengths(int min_match, int max_match);

}  // namespace ampflash
