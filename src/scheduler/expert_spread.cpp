#include "scheduler/expert_spread.h"

#include <algorithm>
#include <cmath>

namespace ampflash {

double ExpertSpread::extra_experts(int sequences, int rows) const {
  if (chosen_ >= experts_) return 0;
  const double independent_rows =
      std::pow(sequences, across_sequences_) * std::pow(1.0 * rows / sequences, within_sequence_);
  return experts_ * (1 - std::pow(miss_chance(), independent_rows)) - chosen_;
}

// Updates the two exponents by one step of normalized least mean squares. Let n be the number of independent rows that
// would read `distinct` experts. Then `seen` is log n, and the exponents predict it as
// across_sequences_ * log(sequences) + within_sequence_ * log(rows / sequences).
void ExpertSpread::learn(int sequences, int rows, double distinct) {
  constexpr double kLearningRate = 0.25;
  if (rows == 1 || chosen_ >= experts_) return;
  // At least 0.5, because with no unread experts the number of independent rows would be infinite.
  const double unread = std::max(experts_ - std::max(distinct, chosen_), 0.5);
  const double seen = std::log(std::log(unread / experts_) / std::log(miss_chance()));
  const double across = std::log(sequences);
  const double within = std::log(1.0 * rows / sequences);
  const double error = seen - across_sequences_ * across - within_sequence_ * within;
  const double step = kLearningRate * error / (across * across + within * within);
  across_sequences_ = std::clamp(across_sequences_ + step * across, 0.0, 1.0);
  within_sequence_ = std::clamp(within_sequence_ + step * within, 0.0, 1.0);
}

}  // namespace ampflash
