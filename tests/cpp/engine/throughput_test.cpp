// Runs batches of requests through the round planner, from their common start until the last one ends, on simulated
// cards.
#include <gtest/gtest.h>

#include <algorithm>
#include <list>
#include <random>
#include <tuple>
#include <utility>

#include "scheduler/round_planner.h"
#include "simulated_drafts.h"

namespace ampflash {
namespace {

constexpr int kVocabSize = 100;
constexpr int kReplyTokens = 512;

// Microseconds for one layer's matmuls at each of kTimedRows: measured on an H200, and projected for an RTX 3090.
using MatmulTimes = std::array<double, kTimedRows.size()>;
constexpr MatmulTimes kH200{74, 74, 74, 76, 85, 102, 117, 165, 190, 275, 356};
constexpr MatmulTimes kRtx3090{290, 292, 294, 298, 308, 386, 514, 771, 1028, 1542, 2056};

RoundCosts gemma_31b_with_dflash(const MatmulTimes& times) {
  constexpr double kLayerBytes = 247e6;
  RoundCosts costs{.weights_per_byte = 1.94,
                   .target_bytes = 16.5e9,
                   .drafter_bytes = 1.5e9,
                   .target_attention = {51200, 327680, 819200, 1024}};
  std::ranges::transform(times, costs.seconds_per_byte.begin(), [](double time) { return time * 1e-6 / kLayerBytes; });
  return costs;
}

// Each of the first `right_drafts` draft tokens is accepted with the chance `accuracy`, if those before it were.
struct Drafts {
  int right_drafts;
  double accuracy = 1;
};

// How many of the round's tokens go to `sequence`. If they do not divide evenly, this simulates the worst case, in
// which the extra ones always go to the same requests.
int rows_of(const Round& round, const Sequence& sequence) {
  const auto earlier = std::ranges::count_if(
      round.step.entries, [&](Step::Entry other) { return other.sequence->request().id < sequence.request().id; });
  const int rows = round.shape.rows / round.sequences() + (earlier < round.shape.rows % round.sequences() ? 1 : 0);
  return std::min(rows, fitting_block_rows(16, round.sequences()));
}

double tokens_per_second(int streams, Drafts drafts, const RoundCosts& costs) {
  const DrafterLimits drafter =
      drafts.right_drafts > 0 ? DrafterLimits::of_model(Drafting::kChains, 15, 16) : DrafterLimits{};
  RoundPlanner planner(drafter, kVocabSize, 0);
  planner.set_costs(costs);
  std::list<Sequence> running;
  for (int id = 0; id < streams; ++id) running.emplace_back(Request{id, {1}, kReplyTokens}, kVocabSize, 1024);
  std::mt19937 random(1);
  std::vector<std::tuple<RequestId, int, Acceptance>> unread;
  double seconds = 0;
  while (!running.empty()) {
    Step step;
    for (Sequence& sequence : running) step.entries.push_back({&sequence, drafter.lookahead()});
    const Round round = planner.plan(step, false);
    EXPECT_GE(4 * round.sequences(), std::ssize(running));
    // The engine plans a round while the one before is still running, so it learns of each result a round late.
    for (const auto& [id, rows, acceptance] : std::exchange(unread, {})) planner.note_acceptance(id, rows, acceptance);
    int64_t context = 0;
    for (const auto& [sequence, lookahead] : round.step.entries) {
      const int rows = rows_of(round, *sequence);
      const Acceptance acceptance = accept_chain(std::min(rows, 1 + drafts.right_drafts), drafts.accuracy, random);
      unread.emplace_back(sequence->request().id, rows, acceptance);
      context += sequence->computed;
      sequence->computed += acceptance.count;
    }
    const DraftWork draft = draft_work(drafter, round.sequences(), round.shape.rows);
    seconds += costs.seconds(round.sequences(), round.shape.rows, draft, context);
    running.remove_if([](const Sequence& sequence) { return sequence.computed >= kReplyTokens; });
  }
  return streams * kReplyTokens / seconds;
}

// Both sides of each size at which the matmuls' time jumps, and some sizes between.
constexpr std::array kStreams{1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 12, 13, 16,
                              17, 20, 24, 25, 28, 32, 33, 48, 49, 64, 65, 128};

TEST(Throughput, AnotherStreamNeverLowersItByOver3Percent) {
  for (const MatmulTimes& times : {kH200, kRtx3090}) {
    for (const Drafts drafts : {Drafts{0}, Drafts{3}, Drafts{15, 0.5}}) {
      double best = 0;
      for (const int streams : kStreams) {
        const double rate = tokens_per_second(streams, drafts, gemma_31b_with_dflash(times));
        EXPECT_GT(rate, 0.97 * best) << streams << " streams, " << drafts.right_drafts << " drafts, " << times[0];
        best = std::max(best, rate);
      }
    }
  }
}

// Here only the first three draft tokens are ever accepted, so verifying more is always wasted time.
TEST(Throughput, RetryingRejectedDraftsCostsLittle) {
  const RoundCosts costs = gemma_31b_with_dflash(kH200);
  for (const int streams : {8, 16}) {
    const DraftWork draft{streams * 8};
    const double ideal = 4 * streams / costs.seconds(streams, 4 * streams, draft, streams * kReplyTokens / 2);
    EXPECT_GT(tokens_per_second(streams, {3}, costs), 0.96 * ideal) << streams;
  }
}

// In so large a batch, most requests verify no drafts, so their own acceptance estimates stay optimistic.
TEST(Throughput, APoorDrafterCostsALargeBatchLittle) {
  const RoundCosts costs = gemma_31b_with_dflash(kH200);
  for (const int streams : {33, 40, 49, 65}) {
    EXPECT_GT(tokens_per_second(streams, {15, 0.5}, costs), 0.97 * tokens_per_second(streams, {0}, costs)) << streams;
  }
}

TEST(RoundCosts, ARecurrentStateIsReadOnceForEachSequenceAndNotForEachRow) {
  const RoundCosts without = gemma_31b_with_dflash(kH200);
  RoundCosts with = without;
  with.state_bytes = without.target_bytes / 100;
  const auto added = [&](int sequences, int rows) {
    return with.seconds(sequences, rows, {}, 0) - without.seconds(sequences, rows, {}, 0);
  };
  const double one_state = without.seconds(1, 1, {}, 0) / 100;
  EXPECT_NEAR(added(1, 16), one_state, 1e-9);
  EXPECT_NEAR(added(16, 16), 16 * one_state, 1e-9);
}

}  // namespace
}  // namespace ampflash
