#include "scheduler/round_costs.h"

#include <algorithm>

namespace ampflash {

double RoundCosts::seconds(int sequences, int rows, DraftWork draft, int64_t context) const {
  if (target_bytes == 0) return 1;
  const auto per_byte = [&](int count) {
    return seconds_per_byte.at(std::ranges::lower_bound(kTimedRows, count) - kTimedRows.begin());
  };
  // A one-token matmul is memory-bound, so the first timing gives the cost of reading a byte. The largest matmul is
  // compute-bound, so the last timing gives the cost of a multiplication.
  const double per_multiplication = seconds_per_byte.back() / (weights_per_byte * kTimedRows.back());
  const double per_token =
      std::max(cache_bytes * seconds_per_byte.front(), row_multiplications * rows / sequences * per_multiplication);
  return target_bytes * per_byte(rows) + (draft.rows > 0 ? draft.share * drafter_bytes * per_byte(draft.rows) : 0) +
         static_cast<double>(context) * per_token +
         static_cast<double>(std::min(context, int64_t{sequences} * window)) * window_bytes * seconds_per_byte.front();
}

}  // namespace ampflash
