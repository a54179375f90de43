#include "scheduler/round_costs.h"

#include <algorithm>

namespace ampflash {

double RoundCosts::seconds(int sequences, int rows, DraftWork draft, int64_t context) const {
  if (target_bytes == 0) return 1;
  // A one-token matmul is memory-bound, so the first timing gives the cost of reading a byte. The largest matmul is
  // compute-bound, so the last timing gives the cost of a multiplication.
  const double per_read = seconds_per_byte.front();
  const double per_multiplication = seconds_per_byte.back() / (weights_per_byte * kTimedRows.back());
  const auto forward_pass = [&](int tokens, double weight_bytes, const AttentionWork& attention) {
    const double per_byte = seconds_per_byte.at(std::ranges::lower_bound(kTimedRows, tokens) - kTimedRows.begin());
    const double per_key = std::max(attention.global_bytes * per_read,
                                    attention.global_multiplications * tokens / sequences * per_multiplication);
    const auto window_keys = static_cast<double>(std::min(context, int64_t{sequences} * attention.window));
    return weight_bytes * per_byte + static_cast<double>(context) * per_key +
           window_keys * attention.window_bytes * per_read;
  };
  const double verifying = forward_pass(rows, target_bytes, target_attention) + target_overhead +
                           sequences * state_bytes * per_read +
                           seconds_per_target_expert * expert_spread.extra_experts(sequences, rows);
  if (draft.rows == 0) return verifying;
  const double drafting = forward_pass(draft.rows, drafter_bytes, drafter_attention) + drafter_overhead +
                          seconds_per_drafter_expert * expert_spread.extra_experts(sequences, draft.rows);
  return verifying + draft.passes * drafting;
}

}  // namespace ampflash
