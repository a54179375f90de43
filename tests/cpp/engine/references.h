// Plain definitions, in double precision, that the tests of several kernels compare with.
#pragma once

#include <cmath>
#include <numeric>
#include <vector>

namespace ampflash::testing {

inline constexpr float kNormEpsilon = 1e-6F;

inline double silu(double x) { return x / (1 + std::exp(-x)); }

// `weights` is null for a norm that has none.
inline std::vector<double> rms_normed(std::vector<double> row, const float* weights) {
  const double squares = std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  const double factor = 1 / std::sqrt(squares / static_cast<double>(row.size()) + kNormEpsilon);
  for (size_t i = 0; i < row.size(); ++i) row[i] *= factor * (weights != nullptr ? weights[i] : 1);
  return row;
}

}  // namespace ampflash::testing
