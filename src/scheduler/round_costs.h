#pragma once

#include <array>
#include <cstdint>

namespace ampflash {

// The row counts at which autotuning times the matmuls. The scheduler chooses a round's size from among them.
inline constexpr std::array kTimedRows{1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128};

// The drafter's part in a round.
struct DraftWork {
  int rows = 0;  // tokens in each of the drafter's forward passes; 0 if it does not run
  // The fraction of RoundCosts::drafter_bytes that is read. It is below 1 if the drafter runs fewer steps than its
  // maximum.
  double share = 1;
};

// A cost model for one round of speculative decoding, used to choose how many draft tokens to verify. Byte counts are
// for one rank. Until autotuning fills in the fields, all rounds cost the same.
struct RoundCosts {
  // Matmul time per byte of weights, for each batch size in kTimedRows.
  std::array<double, kTimedRows.size()> seconds_per_byte{};
  double weights_per_byte = 0;
  double target_bytes = 0;
  double drafter_bytes = 0;
  // Attention's work per token of context in the global layers: bytes read, and multiplications per query row.
  double cache_bytes = 0;
  double row_multiplications = 0;
  // The bytes that attention reads for each token in the sliding layers, and their longest window.
  double window_bytes = 0;
  int window = 0;

  // `context` is summed over the sequences.
  [[nodiscard]] double seconds(int sequences, int rows, DraftWork draft, int64_t context) const;
};

}  // namespace ampflash
