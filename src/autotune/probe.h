#pragma once

#include <vector>

#include "runtime/stepper.h"

namespace ampflash {

struct Probe {
  float embedding_scale = 0;
  double acceptance_length = 0;
};

// Some DFlash configs do not say by what factor the drafter's token embeddings were scaled in training. A wrong factor
// only lowers acceptance. So this tries each candidate factor on a few prompts, and keeps the first unless another is
// clearly better. It returns each candidate's result, the chosen one first. A candidate that cannot win is not tried to
// the end.
std::vector<Probe> probe_embedding_scale(Stepper& stepper);

}  // namespace ampflash
