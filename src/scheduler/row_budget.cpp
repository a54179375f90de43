#include "scheduler/row_budget.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

namespace ampflash {
namespace {

constexpr float kLowestFreshChance = 0.7F;
constexpr float kBandDecay = 0.55F;
constexpr float kLearningRate = 0.125F;
constexpr float kRateAfterRest = 0.5F;
// While drafting is switched off because it does not pay, an occasional round drafts anyway, to measure the acceptance
// rate again. Those rounds may waste at most this fraction of the time.
constexpr double kRetryShare = 0.01;
// A band is a group of draft tokens of similar rank in the tree. A failure is a round that verifies the band and
// accepts none of its tokens. In rounds that leave a band out, its estimated acceptance rate drifts back up towards
// untried_after()'s guess, so that the band is tried again. After n failures in a row, that rise uses the n-th of these
// learning rates in place of kLearningRate, which delays the next try.
constexpr std::array kRatesAfterFailures{0.02F, 0.02F, 0.01F, 0.005F, 0.0025F};
// A band's failures are forgotten once the acceptance rate of the band before it has risen by this much, since the text
// has then become easier to predict.
constexpr float kImprovement = 0.25F;
// Some requests may skip a round only if that raises throughput by at least this factor, since skipping makes their
// streaming uneven.
constexpr double kSitOutGain = 1.02;
constexpr int kFewestWithSitOuts = 8;
// A draft token that is at least this likely to be accepted counts as certain.
constexpr float kCertain = 0.95F;
// A request's estimated acceptance rate is a weighted mean of its own measured rate and the batch's average. Its own
// rate gets at most this weight.
constexpr float kOwnWeight = 0.5F;

// Guesses the acceptance rate of a band of draft tokens that was not verified, as a fraction of `chance`, the rate of
// the band before it. That fraction approaches 1 as `chance` does, so that the tree grows on predictable text.
float untried_after(float chance) { return chance * std::max(kBandDecay, chance * chance); }

// The batch's mean acceptance rate for the `row`-th likeliest draft token. Each request is weighted by how often it has
// recently verified draft tokens of about that rank.
float pooled_chance(std::span<const RowDemand> demands, int row) {
  constexpr float kWeightOfGuess = 1e-3F;
  float sum = 0;
  float total_weight = 0;
  for (const RowDemand& demand : demands) {
    const float weight = demand.record->evidence(row) + kWeightOfGuess;
    sum += weight * demand.record->chance(row);
    total_weight += weight;
  }
  return sum / total_weight;
}

struct Forecast {
  // Element n is the expected number of accepted draft tokens if the round verifies the batch's n likeliest ones.
  std::vector<float> accepted{0};
  int certain_drafts = kMaxDepth;  // every request has at least this many draft tokens with a chance >= kCertain
};

// Estimates how many draft tokens would be accepted. Each request's rates are pulled towards the batch's average.
// Otherwise the drafts would go to requests that were merely lucky, or whose optimistic initial rates are untested.
Forecast forecast_drafts(std::span<const RowDemand> demands) {
  // The most draft tokens to consider for one request: four times an equal share of the largest round.
  const int most = std::min(kMaxDepth, 4 * kMaxLogitRows / static_cast<int>(demands.size()));
  std::array<float, kMaxTreeRows> pooled{};
  for (int row = 1; row <= most; ++row) pooled[row] = pooled_chance(demands, row);
  Forecast forecast;
  std::vector<float>& chances = forecast.accepted;
  for (const auto& [record, ngram_matched, context, max_drafts] : demands) {
    float ngram_probability = ngram_matched > 0 ? 1 : 0;
    int certain = 0;
    for (int row = 1; row <= std::min(max_drafts, most); ++row) {
      ngram_probability *= ngram_chance(ngram_matched + row - 1);
      const float from_record = std::lerp(pooled[row], record->chance(row), kOwnWeight * record->evidence(row));
      chances.push_back(std::max(ngram_probability, from_record));
      certain += certain == row - 1 && chances.back() >= kCertain ? 1 : 0;
    }
    forecast.certain_drafts = std::min(forecast.certain_drafts, certain);
  }
  std::sort(chances.begin() + 1, chances.end(), std::greater{});
  std::partial_sum(chances.begin(), chances.end(), chances.begin());
  return forecast;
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

size_t DraftRecord::band_of(int row) { return std::ranges::upper_bound(kBandStarts, row) - kBandStarts.begin() - 1; }

void DraftRecord::note_acceptance(int rows, const Acceptance& acceptance) {
  for (size_t band = 0; band < evidence_.size(); ++band)
    evidence_[band] = std::lerp(evidence_[band], rows > kBandStarts[band] ? 1.0F : 0.0F, kLearningRate);
  if (rows == 1) return;
  const float rate = std::exchange(is_stale_, false) ? kRateAfterRest : kLearningRate;
  for (size_t band = 0; band < chances_.size(); ++band) {
    const int first = kBandStarts[band];
    const int end = std::min(kBandStarts[band + 1], rows);
    const auto accepted = std::count_if(acceptance.rows.begin(), acceptance.rows.begin() + acceptance.count,
                                        [&](int row) { return row >= first && row < end; });
    const float seen = first < end ? static_cast<float>(accepted) / static_cast<float>(end - first)
                                   : untried_after(chances_[band - 1]);
    const float before = band > 0 ? chances_[band - 1] : 1;
    Failures& failures = failures_[band];
    if (first < end && accepted == 0) {
      failures = {std::min<int>(failures.count + 1, kRatesAfterFailures.size()), before};
    } else if (first < end || before > failures.chance_before + kImprovement) {
      failures = {};
    }
    const bool is_wary = failures.count > 0 && seen > chances_[band];
    chances_[band] += (is_wary ? kRatesAfterFailures[failures.count - 1] : rate) * (seen - chances_[band]);
  }
}

void DraftAllowance::note_queued(int sequences, double seconds, double plain_seconds) {
  token_worth_ = 1.0 / sequences;
  balance_ = std::min(balance_ + kRetryShare, kMostBalance) - (seconds / plain_seconds - 1);
}

DraftWork draft_work(const DrafterLimits& drafter, int sequences, int rows) {
  if (rows == sequences) return {};
  if (!drafter.is_autoregressive()) return {sequences * drafted_block_rows(drafter.block_rows, sequences, rows)};
  const int steps = drafter.steps(sequences, rows);
  const int width = drafter.step_width(sequences, rows);
  const int mean_rows = drafter.reruns_nodes && width > 1 ? 1 + width * (steps - 1) / 2 : width;
  return {sequences * mean_rows, steps};
}

RowChoice choose_rows(std::span<const RowDemand> demands, const DrafterLimits& drafter, const RoundCosts& costs) {
  const auto all = static_cast<int>(demands.size());
  int64_t context = 0;
  int rest = 0;
  for (const RowDemand& demand : demands) {
    context += demand.context;
    rest = std::max(rest, demand.record->rest());
  }
  const Forecast forecast = forecast_drafts(demands);
  const auto wanted = static_cast<int>(forecast.accepted.size()) - 1;
  Option plain;
  Option drafting;
  const auto consider = [&](Option& best, int count, int rows, int drafts) {
    // Whether each of the `count` requests that run verifies the same number of drafts, all of them almost certain.
    const bool is_even = drafts > 0 && rows % count == 0 && rows / count <= 1 + forecast.certain_drafts;
    // A round that leaves requests out must raise throughput by the factor kSitOutGain. An even round is exempt, as
    // running all requests instead would share the rows unevenly. The same requests would then get fewer drafts in
    // every round, and finish last, in a nearly empty batch.
    const bool needs_gain = count < all && !is_even;
    if (needs_gain && count < kFewestWithSitOuts) return;
    // Requests take turns, so the `count` that run are assumed to have the average context and acceptance.
    const double seconds = costs.seconds(count, rows, draft_work(drafter, count, rows), context * count / all);
    const double tokens = count + 1.0 * forecast.accepted[std::min(drafts * all / count, wanted)] * count / all;
    const double rate = tokens / seconds / (needs_gain ? kSitOutGain : 1);
    if (rate > best.rate) best = {{count, rows}, seconds, rate};
  };
  for (int count = all; count >= ceil_div(all, 4); --count) {
    // A round without drafts has `count` rows. Leaving requests out of it is worth trying only if the rest fill a
    // matmul kernel exactly, as the row counts in kTimedRows do.
    if (count == all || std::ranges::binary_search(kTimedRows, count)) consider(plain, count, count, 0);
    const int block = fitting_block_rows(drafter.block_rows, count);
    if (wanted == 0 || block == 1) continue;
    const int most_rows = count * (block < drafter.block_rows ? block : kMaxTreeRows);
    for (const int rows : kTimedRows) {
      if (rows <= count || rows > count * kMaxTreeRows) continue;
      const int filled = drafter.trees ? rows : std::min(rows, count * (1 + drafter.depth));
      consider(drafting, count, filled, std::min(filled, most_rows) - count);
    }
  }
  if (drafting.rate == 0) return plain.choice;
  const double loss_if_all_wrong = drafting.seconds - drafting.choice.sequences / plain.rate;
  const bool retry = rest * kRetryShare * plain.seconds >= loss_if_all_wrong;
  return retry || drafting.rate > plain.rate ? drafting.choice : plain.choice;
}

}  // namespace ampflash
