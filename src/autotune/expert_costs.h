#pragma once

#include "autotune/measurement_log.h"
#include "runtime/stepper.h"

namespace ampflash {

// Fills in the fields of `costs` that only a model with experts has, by timing whole rounds. The caller must already
// have set the other fields.
void add_expert_costs(RoundCosts& costs, Stepper& stepper, MeasurementLog& log);

}  // namespace ampflash
