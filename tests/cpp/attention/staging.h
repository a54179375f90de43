// Copies a Problem into a device's memory, runs attention on it and compares the result with the reference.
#pragma once

#include "device.h"
#include "problem.h"

namespace ampflash::attention_test {

// Lays the problem out so that wrong addressing shows: pages are shuffled, and strides have gaps. The output and all
// memory that must not be read (spare pages, keys outside the window) are filled with NaN.
AttentionArgs stage(Device& device, const Problem& problem);

Answer read_answer(const Device& device, const AttentionArgs& args);

Answer solve(Place place, const Problem& problem);

// The largest ||got - wanted|| / ||wanted|| of any row and head; NaN counts as infinity.
double worst_row_error(const Answer& got, const Answer& wanted);

// The allowed relative error: twice the type's unit roundoff. Three values are rounded to the type: the softmax
// weights, each split-KV partial result, and the output.
double tolerance(HalfType type);

testing::AssertionResult matches(const Answer& got, const Problem& problem);

inline testing::AssertionResult matches_reference(Place place, const Problem& problem) {
  return matches(solve(place, problem), problem);
}

}  // namespace ampflash::attention_test
