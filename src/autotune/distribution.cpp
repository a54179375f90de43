#include "autotune/distribution.h"

#include <algorithm>
#include <cmath>

namespace ampflash {
namespace {

// All tokens with a lower probability than this count together as one outcome.
constexpr double kUnlikely = 1e-5;

}  // namespace

Distribution::Distribution(std::span<const float> logits, float log_total) : is_finite_(std::isfinite(log_total)) {
  const float lowest = log_total + std::log(static_cast<float>(kUnlikely));
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (logits[token] >= lowest) likely_.push_back({token, logits[token] - log_total});
  }
}

double Distribution::divergence_of(std::span<const float> logits, float log_total) const {
  if (!is_finite_ || !std::isfinite(log_total)) return NAN;
  double sum = 0;
  double own_rest = 1;
  double other_rest = 1;
  for (const auto& [token, logprob] : likely_) {
    const double other_logprob = logits[token] - log_total;
    const double probability = std::exp(double{logprob});
    sum += probability * (logprob - other_logprob);
    own_rest -= probability;
    other_rest -= std::exp(other_logprob);
  }
  return sum + own_rest * std::log(std::max(own_rest, kUnlikely) / std::max(other_rest, kUnlikely));
}

}  // namespace ampflash
