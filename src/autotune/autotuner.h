// Autotuning: short measurements at start-up, on the user's cards and weights. They choose the precision of the matmuls
// and of attention, check the rounded embedding and LM head, and give the scheduler its cost model for decoding.
#pragma once

#include "runtime/stepper.h"

namespace ampflash {

struct AutotuneResult {
  Tuning tuning;
  Measurements measurements;  // those that the next start may reuse, whether new or cached
  bool sums_through_host = false;
};

// Runs the measurements and configures `stepper` from them. Overwrites the KV cache, so call it before any request.
// If the rounded tables fail their check, it chooses nothing: the caller is to load the model again without rounding.
AutotuneResult autotune(Stepper& stepper);

}  // namespace ampflash
