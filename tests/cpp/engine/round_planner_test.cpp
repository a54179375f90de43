#include "scheduler/round_planner.h"

#include <gtest/gtest.h>

#include <deque>

namespace ampflash {
namespace {

constexpr int kVocabSize = 100;
constexpr DrafterLimits kLookup{.depth = 3, .min_match = 2, .max_match = 4, .lookup_only = true};

// Plans a round for prompts in which prompt lookup finds a match. The result's sequence pointers dangle.
Round plan_round(const DrafterLimits& drafter, const std::vector<int>& max_drafts) {
  std::deque<Sequence> sequences;
  Step step;
  for (const int most : max_drafts) {
    const Request request{.id = std::ssize(sequences),
                          .prompt = {1, 2, 3, 4, 1, 2, 3},
                          .max_tokens = 9,
                          .max_drafts = most,
                          .tree_rows = 4};
    step.entries.push_back({&sequences.emplace_back(request, kVocabSize, 64), drafter.lookahead()});
  }
  return RoundPlanner(drafter, kVocabSize, 0).plan(step, false);
}

TEST(RoundPlanner, LooksUpOnlyForRequestsThatTakeDrafts) {
  const Round round = plan_round(kLookup, {0, kMaxDepth});
  EXPECT_EQ(round.inputs[0].ngram.count, 0);
  EXPECT_EQ(round.inputs[1].ngram.tokens[0], 4);
  EXPECT_EQ(round.shape.max_rows, 1 + kLookup.depth);
}

TEST(RoundPlanner, TheLookupsDraftFollowsTheSequence) {
  Sequence sequence({.prompt = {1, 2, 3, 4, 1, 2, 3}, .max_tokens = 9}, kVocabSize, 64);
  RoundPlanner planner(kLookup, kVocabSize, 0);
  const auto draft = [&] { return planner.plan({.entries = {{&sequence, 4}}}, false).inputs[0].ngram; };
  EXPECT_EQ(draft().tokens[0], 4);
  EXPECT_EQ(draft().tokens[0], 4);
  sequence.append(4);
  EXPECT_EQ(draft().tokens[0], 1);
  sequence.append(9);
  EXPECT_EQ(draft().count, 0);
}

TEST(RoundPlanner, GoesOnDraftingWhenWholeBlocksNoLongerFit) {
  const DrafterLimits dflash{.depth = 15, .block_rows = 16, .trees = true, .min_match = 3, .max_match = 32};
  for (const DrafterLimits& drafter : {kLookup, dflash}) {
    for (const int count : {8, 9, 33, 64}) {
      const Round round = plan_round(drafter, std::vector(count, kMaxDepth));
      EXPECT_TRUE(round.drafts()) << count;
      EXPECT_LE(round.shape.rows, kMaxLogitRows) << count;
    }
  }
}

TEST(RoundPlanner, TheLengthBoundCoversTwoRounds) {
  for (const auto& [longest, bound] : {std::pair{248, 256}, {249, 1024}, {1016, 1024}, {1017, 0}}) {
    std::deque<Sequence> sequences;
    Step step;
    for (int id = 0; id < 5; ++id) {
      step.entries.push_back({&sequences.emplace_back(Request{id, {1, 2}, 9}, kVocabSize, 2048), 4});
    }
    sequences[3].computed = longest;
    EXPECT_EQ(RoundPlanner({}, kVocabSize, 0).plan(step, true).max_length, bound);
  }
}

TEST(RoundPlanner, SequencesTakeTurnsToSitOut) {
  constexpr int kCount = 35;
  std::deque<Sequence> sequences;
  Step step;
  for (int id = 0; id < kCount; ++id)
    step.entries.push_back({&sequences.emplace_back(Request{id, {1, 2}, 9}, kVocabSize, 64), 1});
  RoundPlanner planner({}, kVocabSize, 0);
  planner.set_costs({.seconds_per_byte = {1, 1, 1, 1, 1, 1, 1, 2, 2, 3, 4}, .weights_per_byte = 2, .target_bytes = 1});
  std::array<int, kCount> turns{};
  Step before;
  for (int number = 0; number < 50; ++number) {
    const Round round = planner.plan(step, number > 0);
    ASSERT_EQ(round.sequences(), 32);
    for (int index = 0; index < round.sequences(); ++index) {
      Sequence* sequence = round.step.entries[index].sequence;
      const RoundInput& input = round.inputs[index];
      ++turns[sequence->request().id];
      ASSERT_EQ(input.behind, std::ranges::count(before.entries, sequence, &Step::Entry::sequence) > 0);
      ASSERT_TRUE(!input.behind || before.entries.at(index + input.shift).sequence == sequence);
    }
    EXPECT_LE(std::ranges::max(turns) - std::ranges::min(turns), 1);
    before = round.step;
  }
}

}  // namespace
}  // namespace ampflash
