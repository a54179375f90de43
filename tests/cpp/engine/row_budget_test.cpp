// Tests choose_rows, which picks how many draft tokens to verify, on simulated requests with an RTX 3090's costs.
#include "scheduler/row_budget.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "simulated_drafts.h"

namespace ampflash {
namespace {

constexpr int kBlockRows = 16;
constexpr DrafterLimits kDrafter{.depth = kBlockRows - 1, .block_rows = kBlockRows, .trees = true};

RoundCosts rtx_3090() {
  RoundCosts costs{
      .weights_per_byte = 1.94, .target_bytes = 16.5e9, .drafter_bytes = 1.5e9, .target_attention = {51200, 327680}};
  for (size_t index = 0; index < kTimedRows.size(); ++index) {
    costs.seconds_per_byte[index] = std::max(1 + 0.004 * kTimedRows[index], kTimedRows[index] / 18.0) / 850e9;
  }
  return costs;
}

// A simulated request that drafts a chain. Each draft token is accepted with the probability `accuracy`.
struct Simulated {
  double accuracy;
  int context = 1000;
  DraftRecord record;
  std::mt19937 random{1};

  // Simulates decoding with `rows` verified tokens a round, or with choose_rows deciding if `rows` is 0.
  double tokens_per_second(int rounds, int rows = 0) {
    double tokens = 0;
    double seconds = 0;
    for (; rounds > 0; --rounds) {
      const int taken =
          rows > 0 ? rows : choose_rows(std::array{RowDemand{&record, 0, context}}, kDrafter, rtx_3090()).rows;
      const Acceptance acceptance = accept_chain(taken, accuracy, random);
      record.note_queued(taken > 1);
      record.note_acceptance(taken, acceptance);
      tokens += acceptance.count;
      seconds += rtx_3090().seconds(1, taken, draft_work(kDrafter, 1, taken), context);
    }
    return tokens / seconds;
  }
};

TEST(RowBudget, ComesCloseToTheBestFixedCount) {
  for (const int context : {1000, 100'000}) {
    for (const double accuracy : {0.0, 0.3, 0.6, 0.8, 0.95, 1.0}) {
      double best = 0;
      for (const int rows : {1, 2, 4, 8, 16, 24, 32}) {
        best = std::max(best, Simulated{accuracy, context}.tokens_per_second(4000, rows));
      }
      EXPECT_GT((Simulated{accuracy, context}.tokens_per_second(4000)), 0.93 * best) << accuracy << " at " << context;
    }
  }
}

TEST(RowBudget, AUselessDrafterCostsAShortAnswerLittle) {
  const double plain = Simulated{0}.tokens_per_second(200, 1);
  Simulated first{0};
  EXPECT_GT(first.tokens_per_second(200), 0.95 * plain);
  EXPECT_GT((Simulated{0, 1000, first.record.fresh()}.tokens_per_second(200)), 0.97 * plain);
}

TEST(RowBudget, DraftingComesBackWhenItPaysAgain) {
  Simulated request{0};
  request.tokens_per_second(500);
  request.accuracy = 0.8;
  request.tokens_per_second(60);
  EXPECT_GT(request.tokens_per_second(1000), 0.9 * Simulated{0.8}.tokens_per_second(1000, 16));
}

TEST(RowBudget, ATreeGrowsAgainWhenTheTextGetsEasier) {
  Simulated request{0.6};
  request.tokens_per_second(1000);
  request.accuracy = 0.98;
  request.tokens_per_second(30);
  EXPECT_GT(request.tokens_per_second(100), 0.9 * Simulated{0.98}.tokens_per_second(1000, 16));
}

TEST(RowBudget, ALongMatchGetsRowsAtOnce) {
  Simulated request{0};
  request.tokens_per_second(100);
  EXPECT_GE(choose_rows(std::array{RowDemand{&request.record, 32, 1000}}, kDrafter, rtx_3090()).rows, 16);
}

TEST(RowBudget, ManyRequestsShareOneBudget) {
  const DraftRecord record;
  const int rows = choose_rows(std::vector(4, RowDemand{&record, 0, 1000}), kDrafter, rtx_3090()).rows;
  EXPECT_GT(rows, 4);
  EXPECT_LE(rows, 24);
}

TEST(RowBudget, ABeamFitsItsArraysAtAnyLoad) {
  const DrafterLimits assistant = DrafterLimits::of_model(Drafting::kTrees, kMaxDepth, 0);
  for (int sequences = 1; sequences < kMaxLogitRows; ++sequences) {
    for (int rows = sequences + 1; rows <= std::min(kMaxLogitRows, sequences * kMaxTreeRows); ++rows) {
      const int steps = assistant.steps(sequences, rows);
      ASSERT_LE(sequences * steps * beam_width(sequences, rows, steps), kMaxLogitRows) << sequences << ", " << rows;
    }
  }
}

TEST(RowBudget, EachStepOfADrafterPaysForItsAttention) {
  RoundCosts costs = rtx_3090();
  const auto seconds = [&](DraftWork draft) { return costs.seconds(1, 16, draft, 100'000); };
  const double plain = seconds({});
  const double drafting = seconds({1, 7});
  costs.drafter_attention = {.global_bytes = 5120, .window_bytes = 49152, .window = 1024};
  EXPECT_EQ(seconds({}), plain);
  EXPECT_NEAR(seconds({1, 7}) - drafting, 7 * (100'000.0 * 5120 + 1024 * 49152) * 1.004 / 850e9, 1e-9);
}

TEST(RowBudget, ABlockHoldsEveryDraftThatItsRoundCanVerify) {
  for (int sequences = 1; sequences <= kMaxLogitRows / 2; ++sequences) {
    for (int rows = sequences + 1; rows <= kMaxLogitRows; ++rows) {
      const int block = drafted_block_rows(kBlockRows, sequences, rows);
      ASSERT_LE(sequences * block, kMaxLogitRows);
      ASSERT_GE(block, std::min({kBlockRows, kMaxLogitRows / sequences, 2 * ceil_div(rows, sequences)}));
    }
  }
  EXPECT_EQ(drafted_block_rows(kBlockRows, 1, 2), kBlockRows);
  EXPECT_EQ(drafted_block_rows(kBlockRows, 8, 16), 8);
}

TEST(RowBudget, FewRequestsTakeTurnsOnlyIfAllTheirDraftsAreCertain) {
  DraftRecord certain;
  DraftRecord poor;
  for (int round = 0; round < 100; ++round) {
    certain.note_acceptance(8, {4, {0, 1, 2, 3}});
    poor.note_acceptance(8, {1 + round % 2, {0, 1}});
  }
  std::vector demands(7, RowDemand{&certain, 0, 1000});
  const RowChoice choice = choose_rows(demands, kDrafter, rtx_3090());
  EXPECT_EQ(choice.sequences, 6);
  EXPECT_EQ(choice.rows, 24);
  demands.back().record = &poor;
  EXPECT_EQ(choose_rows(demands, kDrafter, rtx_3090()).sequences, 7);
}

TEST(RowBudget, AnAutoregressiveDrafterIsChargedOnlyForItsSteps) {
  // Eight drafter steps cost twice the target's pass, which is never worthwhile. One step is, at 75% acceptance.
  RoundCosts costs = rtx_3090();
  costs.drafter_bytes = costs.target_bytes / 4;
  const DrafterLimits assistant = DrafterLimits::of_model(Drafting::kTrees, 8, 0);
  DraftRecord record;
  for (int round = 0; round < 100; ++round) {
    record.note_queued(true);
    record.note_acceptance(kMaxTreeRows, {round % 4 == 0 ? 1 : 2, {0, 1}});
  }
  EXPECT_EQ(choose_rows(std::array{RowDemand{&record, 0, 1000}}, assistant, costs).rows, 2);
}

// A cost model in which matmul time rises in steps with the batch size, as on an H100.
RoundCosts stepped_costs() {
  return {.seconds_per_byte = {99, 99, 99, 99, 103, 111, 126, 162, 207, 280, 340},
          .weights_per_byte = 1.94,
          .target_bytes = 64e-6,
          .drafter_bytes = 6e-6};
}

// Simulates `streams` requests, each of which accepts exactly its first `right_drafts` draft tokens in every round.
double tokens_per_second(int streams, int right_drafts) {
  DraftRecord record;
  double tokens = 0;
  double seconds = 0;
  for (int round = 0; round < 400; ++round) {
    const std::vector demands(streams, RowDemand{&record, 0, 100, right_drafts > 0 ? kDrafter.depth : 0});
    const auto [count, rows] = choose_rows(demands, kDrafter, stepped_costs());
    EXPECT_GE(4 * count, streams);
    const int block = fitting_block_rows(kBlockRows, count);
    Acceptance acceptance{std::min({ceil_div(rows, count), block, 1 + right_drafts}), {0, 1, 2, 3}};
    record.note_queued(rows > count);
    record.note_acceptance(std::min(ceil_div(rows, count), block), acceptance);
    if (round < 100) continue;
    tokens += std::min(rows, count * std::min(block, 1 + right_drafts));
    seconds += stepped_costs().seconds(count, rows, draft_work(kDrafter, count, rows), 0);
  }
  return tokens / seconds;
}

TEST(RowBudget, AnotherStreamNeverLowersTheThroughputByOver3Percent) {
  for (const int right_drafts : {0, 3}) {
    double best = 0;
    for (int streams = 1; streams <= kMaxLogitRows; ++streams) {
      const double rate = tokens_per_second(streams, right_drafts);
      EXPECT_GT(rate, 0.97 * best) << streams << " streams with " << right_drafts << " right drafts";
      best = std::max(best, rate);
    }
  }
}

}  // namespace
}  // namespace ampflash
