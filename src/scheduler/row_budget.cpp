#include "scheduler/row_budget.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace ampflash {
namespace {

constexpr float kLowestFreshChance = 0.7F;
constexpr float kBandDecay = 0.55F;
constexpr float kLearningRate = 0.125F;
constexpr float kRateAfterRest = 0.5F;
// While drafting is switched off as too slow, this fraction of the time is spent checking whether it has become faster.
constexpr double kRetryShare = 0.01;
// After a band of draft tokens has been rejected entirely, its estimated acceptance rate recovers at this low learning
// rate, so that those tokens are not retried too soon.
constexpr float kRateAfterFailure = 0.02F;
// Some requests may skip a round only if that raises throughput by at least this factor, since skipping makes their
// streaming uneven.
constexpr double kSitOutGain = 1.02;
constexpr int kFewestWithSitOuts = 8;

// Extrapolates the acceptance rate of draft tokens that were not verified, from the rate `chance` of the likelier ones
// before them. A high `chance` thus lets the tree grow.
float untried_after(float chance) { return chance * std::max(kBandDecay, chance * chance); }

// Element n of the result is the expected number of accepted drafts if the round verifies the n likeliest drafts, taken
// from all the requests.
std::vector<float> expected_acceptances(std::span<const RowDemand> demands) {
  const int most = 4 * kMaxLogitRows / static_cast<int>(demands.size());  // no request gets more rows than this
  std::vector<float> chances{0};
  for (const RowDemand& demand : demands) {
    float ngram_probability = demand.ngram_matched > 0 ? 1 : 0;
    for (int row = 1; row <= std::min(demand.max_drafts, most); ++row) {
      ngram_probability *= ngram_chance(demand.ngram_matched + row - 1);
      chances.push_back(std::max(ngram_probability, demand.record->chance(row)));
    }
  }
  std::sort(chances.begin() + 1, chances.end(), std::greater{});
  std::partial_sum(chances.begin(), chances.end(), chances.begin());
  return chances;
}

DraftWork draft_work(const DrafterLimits& drafter, int sequences, int rows) {
  if (!drafter.stepwise) return {sequences * std::max(fitting_block_rows(drafter.block_rows, sequences), 1)};
  const int steps = drafter.steps(sequences, rows);
  return {sequences * (drafter.trees ? beam_width(sequences, rows, steps) : 1), 1.0 * steps / drafter.depth};
}

struct Option {
  RowChoice choice{};
  double seconds = 0;
  double rate = 0;  // tokens a second
};

}  // namespace

DraftRecord::DraftRecord(float first_chance) {
  chances_[0] = first_chance;
  for (size_t band = 1; band < chances_.size(); ++band) chances_[band] = untried_after(chances_[band - 1]);
}

DraftRecord DraftRecord::fresh() const {
  DraftRecord record(kLowestFreshChance);
  for (size_t band = 0; band < chances_.size(); ++band)
    record.chances_[band] = std::max(record.chances_[band], chances_[band]);
  record.rest_ = rest_;
  return record;
}

void DraftRecord::note_queued(bool with_drafts) {
  is_stale_ |= with_drafts && rest_ > 1;
  rest_ = with_drafts ? 0 : std::min(rest_ + 1, kLongestRest);
}

float DraftRecord::chance(int row) const {
  return chances_[std::ranges::upper_bound(kBandStarts, row) - kBandStarts.begin() - 1];
}

void DraftRecord::note_acceptance(int rows, const Acceptance& acceptance) {
  if (rows == 1) return;
  const float rate = std::exchange(is_stale_, false) ? kRateAfterRest : kLearningRate;
  for (size_t band = 0; band < chances_.size(); ++band) {
    const int first = kBandStarts[band];
    const int end = std::min(kBandStarts[band + 1], rows);
    const auto accepted = std::count_if(acceptance.rows.begin(), acceptance.rows.begin() + acceptance.count,
                                        [&](int row) { return row >= first && row < end; });
    const float seen = first < end ? static_cast<float>(accepted) / static_cast<float>(end - first)
                                   : untried_after(chances_[band - 1]);
    if (first < end) has_failed_[band] = accepted == 0;
    const bool is_wary = has_failed_[band] && seen > chances_[band];
    chances_[band] += (is_wary ? kRateAfterFailure : rate) * (seen - chances_[band]);
  }
}

RowChoice choose_rows(std::span<const RowDemand> demands, const DrafterLimits& drafter, const RoundCosts& costs) {
  const auto all = static_cast<int>(demands.size());
  int64_t context = 0;
  int rest = 0;
  for (const RowDemand& demand : demands) {
    context += demand.context;
    rest = std::max(rest, demand.record->rest());
  }
  const std::vector<float> expected = expected_acceptances(demands);
  const auto wanted = static_cast<int>(expected.size()) - 1;
  Option plain;
  Option drafting;
  for (int count = all; count == all || count >= std::max(kFewestWithSitOuts, ceil_div(all, 4)); --count) {
    // Requests take turns, so the `count` that run are assumed to have the average context and acceptance.
    const auto consider = [&](Option& best, int rows, int drafts, DraftWork draft) {
      const double seconds = costs.seconds(count, rows, draft, context * count / all);
      const double tokens = count + 1.0 * expected[std::min(drafts * all / count, wanted)] * count / all;
      const double rate = tokens / seconds / (count < all ? kSitOutGain : 1);
      if (rate > best.rate) best = {{count, rows}, seconds, rate};
    };
    consider(plain, count, 0, {});
    const int block = fitting_block_rows(drafter.block_rows, count);
    if (wanted == 0 || block == 1) continue;
    const int most_rows = count * (block < drafter.block_rows ? block : kMaxTreeRows);
    for (const int rows : kTimedRows) {
      if (rows <= count || rows > count * kMaxTreeRows) continue;
      consider(drafting, rows, std::min(rows, most_rows) - count, draft_work(drafter, count, rows));
    }
  }
  if (drafting.rate == 0) return plain.choice;
  const double loss_if_all_wrong = drafting.seconds - drafting.choice.sequences / plain.rate;
  const bool retry = rest * kRetryShare * plain.seconds >= loss_if_all_wrong;
  return retry || drafting.rate > plain.rate ? drafting.choice : plain.choice;
}

}  // namespace ampflash
