// Autotuning: short measurements at start-up, on the user's cards and weights. They choose the precision of the matmuls
// and of attention, check that the quantized embedding and LM head are accurate enough, and give the scheduler its cost
// model for decoding.
#pragma once

#include "runtime/stepper.h"

namespace ampflash {

struct AutotuneResult {
  Tuning tuning;
  Measurements measurements;  // new and cached results, for the next start to reuse
  bool sums_through_host = false;
};

// Runs the measurements and configures `stepper` from them. Overwrites the KV cache, so call it before any request. If
// the quantized embedding and LM head prove too lossy, it stops early, and the caller must reload them unquantized.
AutotuneResult autotune(Stepper& stepper);

}  // namespace ampflash
