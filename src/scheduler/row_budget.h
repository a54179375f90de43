// Chooses how many draft tokens (rows) a round of speculative decoding verifies, to maximise tokens a second.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "drafters/limits.h"
#include "scheduler/round_costs.h"

namespace ampflash {

// Recent acceptance rates of draft tokens, by their rank in the draft tree (likeliest first), for one request or for
// all together. Neighbouring ranks are grouped into bands, each with one rate.
class DraftRecord {
 public:
  // Starts optimistic, so that the first round uses drafts and measures the real acceptance rates.
  DraftRecord() : DraftRecord(0.9F) {}
  // Call this on the record of all requests, to get a new request's starting record. The rates are copied, but low ones
  // are raised to a minimum, so that a new request tries drafting even if recent requests accepted few drafts.
  [[nodiscard]] DraftRecord fresh() const;

  [[nodiscard]] float chance(int row) const { return chances_[band_of(row)]; }
  // The share of recent rounds that verified a draft token in the same band as rank `row`. If it is near 0,
  // `chance(row)` is only a guess.
  [[nodiscard]] float evidence(int row) const { return evidence_[band_of(row)]; }
  // The number of rounds since the last one with drafts.
  [[nodiscard]] int rest() const { return rest_; }

  void note_queued(bool with_drafts);
  void note_acceptance(int rows, const Acceptance& acceptance);

 private:
  static constexpr int kLongestRest = 1 << 20;
  static constexpr std::array kBandStarts{1, 2, 4, 8, 16, 24, kMaxTreeRows};

  // The latest run of rounds in which all of a band's draft tokens were rejected.
  struct Failures {
    int count = 0;
    // The previous band's acceptance rate at the time of the latest failure. `count` is reset once that band does
    // clearly better.
    float chance_before = 0;
  };

  explicit DraftRecord(float first_chance);
  static size_t band_of(int row);

  std::array<float, kBandStarts.size() - 1> chances_{};
  std::array<float, kBandStarts.size() - 1> evidence_{};
  std::array<Failures, kBandStarts.size() - 1> failures_{};
  int rest_ = kLongestRest;
  bool is_stale_ = false;
};

// Limits the time that rejected drafts may waste. In a model with experts, every draft makes the round read more
// experts, and the acceptance estimates are too noisy to switch drafting off soon enough. So this class keeps a
// balance, the time that drafts have saved minus the time that they have cost, and allows drafts only while it is
// positive.
class DraftAllowance {
 public:
  [[nodiscard]] bool allows_drafts() const { return balance_ > 0; }
  // `seconds` is the estimated time of a round of `sequences` requests, and `plain_seconds` its time without drafts.
  void note_queued(int sequences, double seconds, double plain_seconds);
  void note_accepted(int drafts) { balance_ = std::min(balance_ + drafts * token_worth_, kMostBalance); }

 private:
  // The cap on `balance_`. It is high enough that a few unlucky rounds do not switch a good drafter off.
  static constexpr double kMostBalance = 12;

  // Both of these count time in units of one round without drafts. `token_worth_` is what an accepted draft saves.
  double balance_ = kMostBalance;
  double token_worth_ = 0;
};

// The inputs for estimating how many of one request's draft tokens would be accepted.
struct RowDemand {
  const DraftRecord* record;
  int ngram_matched;  // how many of the request's last tokens prompt lookup matched; 0 if lookup has no draft
  int context;
  int max_drafts = kMaxDepth;
};

struct RowChoice {
  int sequences;  // how many requests run, counted from the first; the others skip this round
  int rows;       // tokens to verify, over all requests; equals `sequences` if the round has no drafts
};

// How much the drafter computes for a round that verifies `rows` tokens in all, for `sequences` requests.
DraftWork draft_work(const DrafterLimits& drafter, int sequences, int rows);

// Chooses how many requests run in the next round, and how many tokens it verifies. A matmul's time rises in jumps, one
// every 8 to 32 tokens, so leaving a few requests out to stay below a jump can raise throughput. At least a quarter of
// the requests always run.
RowChoice choose_rows(std::span<const RowDemand> demands, const DrafterLimits& drafter, const RoundCosts& costs);

}  // namespace ampflash
