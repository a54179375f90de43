#pragma once

#include "autotune/measurement_log.h"
#include "runtime/stepper.h"

namespace ampflash {

// Fills in the parts of `costs` that only a model with experts has, by timing whole rounds. The other parts must be
// set.
void add_expert_costs(RoundCosts& costs, Stepper& stepper, MeasurementLog& log);

}  // namespace ampflash
