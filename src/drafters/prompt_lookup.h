#pragma once

#include "drafters/drafter.h"

namespace ampflash {

struct PromptLookupSpec {
  int depth = 0;
  int min_match = 0;
  int max_match = 0;
};

// Finds where the last few tokens stood before, and guesses that the same follows again.
class PromptLookup final : public Drafter {
 public:
  explicit PromptLookup(const PromptLookupSpec& spec);

  [[nodiscard]] int depth(int /*sequences*/) const override { return spec_.depth; }
  int offer(const Offer& offer) override;

 private:
  PromptLookupSpec spec_;
};

}  // namespace ampflash
