#pragma once

#include <array>
#include <cstdint>

namespace ampflash {

// The row counts at which the start-up trials time the products, and among which trees choose.
inline constexpr std::array kTimedRows{1, 2, 4, 8, 16, 24, 32, 48, 64, 128};

// How long a round takes on this machine, closely enough to choose its rows. Amounts are one rank's.
struct RoundCosts {
  std::array<double, kTimedRows.size()> seconds_per_byte{};  // of weights
  double weights_per_byte = 0;
  double target_bytes = 0;
  double drafter_bytes = 0;
  // For each token of context, in the layers that see all of it.
  double cache_bytes = 0;
  double row_multiplications = 0;

  // `context` is all sequences' together. `draft_rows` is 0 if the drafter rests.
  [[nodiscard]] double seconds(int sequences, int rows, int draft_rows, int64_t context) const;
};

}  // namespace ampflash
