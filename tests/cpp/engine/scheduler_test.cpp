#include <gtest/gtest.h>
#include <malloc.h>

#include "traffic.h"

namespace ampflash {
namespace {

void check_random_traffic(bool has_state) {
  std::map<std::string, int64_t> seen;
  for (uint32_t seed = 0; seed < 50 && !::testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RandomTraffic traffic(seed, has_state);
    traffic.run(40);
    traffic.engine.scheduler().forget_prefixes();
    EXPECT_EQ(traffic.engine.scheduler().pool().idle_blocks() + traffic.engine.scheduler().pool().used_host_blocks(),
              0);
    seen["preemptions"] += traffic.engine.scheduler().preemptions();
    seen["spills"] += traffic.engine.spills;
    seen["loads"] += traffic.engine.loads;
    seen["copies"] += traffic.engine.copies;
    seen["chunks with scratch"] += traffic.engine.scratch_chunks;
    seen["packed steps"] += traffic.engine.packed_steps;
    seen["extended rounds"] += traffic.engine.extended_rounds;
    seen["discarded rounds"] += traffic.engine.discarded_rounds;
  }
  for (const auto& [what, count] : seen) EXPECT_GT(count, 20) << what;
}

TEST(Scheduler, MixedRequestsReadOnlyTheirOwnKeysAndLeaveEveryPageFreeOrCached) { check_random_traffic(false); }

TEST(Scheduler, MixedRequestsReadOnlyTheirOwnRecurrentStates) { check_random_traffic(true); }

TEST(Scheduler, MemoryIsFlatOverTwoThousandRequests) {
  RandomTraffic traffic(1);
  const auto heap_after = [&](int requests) {
    traffic.run(requests);
    traffic.engine.drop_recorded_tokens();
    const struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
  };
  const size_t early = heap_after(200);
  // The 64 KiB allow for variation in the prefix cache. A leak of 40 bytes a request would exceed them.
  EXPECT_LT(heap_after(2000), early + 1800 * sizeof(SimulatedEngine::Record) + 64 * 1024);
}

TEST(Scheduler, ShortRequestsWaitRatherThanPreemptEachOther) {
  SimulatedEngine engine(rtx_3090(20'000));
  for (int id = 0; id < 12; ++id) engine.submit(ask(text(40, id), 480));
  int most_running = 0;
  while (engine.open() > 0) most_running = std::max(most_running, static_cast<int>(engine.step().entries.size()));
  EXPECT_EQ(engine.scheduler().preemptions(), 0);
  // Each request's 520 tokens take 17, 2 and 1 pages in the three groups of layers.
  EXPECT_EQ(most_running, engine.scheduler().pool().total_blocks() / (17 + 2 + 1));
}

TEST(Scheduler, ALongPromptTakesTurnsWithOtherStreams) {
  SimulatedEngine engine(rtx_3090());
  engine.submit(ask(text(1, 0), 100));
  engine.step();
  engine.submit(ask(text(5000, 1), 1));
  for (const int rows : {0, 512, 0, 512}) {
    const Step step = engine.step();
    EXPECT_EQ(step.is_round() ? 0 : step.rows(), rows);
  }
}

TEST(Scheduler, AShortPromptPassesLongOnesButCannotStarveThem) {
  SimulatedEngine engine(rtx_3090());
  const RequestId first = engine.submit(ask(text(9000, 0), 1));
  engine.submit(ask(text(9000, 1), 1));
  engine.step();
  const RequestId brief = engine.submit(ask(text(100, 2), 1));
  engine.step();
  EXPECT_TRUE(engine.record(brief).finished);
  for (int steps = 0; steps < 40; ++steps) {
    if (engine.open() < 4) engine.submit(ask(text(100, 3 + steps), 1));
    engine.step();
  }
  EXPECT_TRUE(engine.record(first).finished);
}

// Gemma-4-31B's KV cache on a card with room for many concurrent requests.
SimulatedSetup large_card() {
  SimulatedSetup setup = rtx_3090();
  setup.spare_blocks = 1000;
  return setup;
}

TEST(Scheduler, ShortPromptsFillAStepWhichIsShorterWhileOthersDecode) {
  SimulatedEngine engine(large_card());
  for (int id = 0; id < 32; ++id) engine.submit(ask(text(100, id), 5000));
  for (const int rows : {2000, 0, 500, 0, 500, 0, 200, 0, 0}) {
    const Step step = engine.step();
    EXPECT_EQ(step.is_round() ? 0 : step.rows(), rows);
  }
}

TEST(Scheduler, ShortPromptsPassALongOneTogether) {
  SimulatedEngine engine(large_card());
  engine.submit(ask(text(9000, 0), 1));
  engine.step();
  for (int id = 1; id <= 10; ++id) engine.submit(ask(text(100, id), 1));
  EXPECT_EQ(engine.step().entries.size(), 10);
  EXPECT_EQ(engine.step().rows(), 2048);
}

TEST(Scheduler, AFloodOfShortPromptsStarvesNeitherLongOnesNorOtherSalts) {
  SimulatedEngine engine(large_card());
  engine.submit(ask(text(300, 0), 1));
  const RequestId long_one = engine.submit(ask(text(5000, 1), 1));
  Request salted = ask(text(300, 2), 1);
  salted.cache_salt = "pepper";
  const RequestId stranger = engine.submit(salted);
  for (int steps = 0; steps < 10; ++steps) {
    for (int index = 0; engine.open() < 20; ++index) engine.submit(ask(text(300, 100 + 20 * steps + index), 1));
    engine.step();
  }
  EXPECT_TRUE(engine.record(long_one).finished);
  EXPECT_TRUE(engine.record(stranger).finished);
}

TEST(Scheduler, PromptsThatResumeInsideImagesShareAStep) {
  SimulatedEngine engine(large_card());
  std::array requests{ask(text(100, 0), 1), ask(text(100, 1), 1)};
  for (Request& request : requests) {
    request.images = {{.first = 36, .columns = 8, .rows = 8}};
    engine.complete(request);
  }
  for (const Request& request : requests) engine.submit(request);
  EXPECT_EQ(engine.step().rows(), 1 + 1);
}

TEST(Scheduler, AStepsPromptsHaveRoomForTheirPenaltyLists) {
  constexpr int kVocabSize = 100'000;
  SimulatedEngine engine(large_card());
  Request request = ask(text(10, 0), 1);
  for (TokenId token = 0; token < kVocabSize; ++token) request.logit_bias.emplace_back(token, 1.0F);
  for (; request.id < 3; ++request.id) engine.scheduler().add({request, kVocabSize, 100});
  EXPECT_EQ(engine.scheduler().next().value_or(Step{}).entries.size(), 2);
}

TEST(Scheduler, APreemptedRequestIsComputedAgainOnlyIfTheHostIsFull) {
  for (const int host_blocks : {163, 0}) {
    SimulatedSetup setup = rtx_3090(12'000, host_blocks);
    setup.prefix_caching = false;
    SimulatedEngine engine(setup);
    engine.submit(ask(text(100, 0), 1500));
    const SimulatedEngine::Record& second = engine.complete(ask(text(100, 1), 1500));
    EXPECT_GT(engine.scheduler().preemptions(), 0);
    EXPECT_EQ(second.prefilled_rows == 100, host_blocks > 0);
    EXPECT_EQ(second.cached_tokens, 0);
  }
}

TEST(Scheduler, APromptThatIsPreemptedHalfWayScoresEachTokenOnce) {
  for (const int host_blocks : {0, 1000}) {
    // With chunks of one token, the first request's reply fills the cache before the second's prompt is read.
    SimulatedEngine engine(
        {.layers = {hashing_layer(2, 0)}, .limits = {2, 1, 1, 16}, .max_length = 3000, .host_blocks = host_blocks});
    engine.submit(ask(text(10, 0), 2990));
    Request request = ask(text(1000, 1), 1);
    request.prompt_logprobs = 0;
    const SimulatedEngine::Record& record = engine.complete(request);
    EXPECT_GT(engine.scheduler().preemptions(), 0);
    EXPECT_EQ(record.prefilled_rows > 1000, host_blocks == 0);
    EXPECT_EQ(record.scored, Tokens(request.prompt.begin() + 1, request.prompt.end()));
  }
}

TEST(Scheduler, OnlyAChunksLastWindowTakesPages) {
  SimulatedEngine engine(rtx_3090());
  engine.submit(ask(text(9000, 0), 1));
  engine.step();
  EXPECT_EQ(engine.step().rows(), 2048);
  const BlockPool& pool = engine.scheduler().pool();
  // The target's sliding layers hold two windows of 32 pages. The other two groups hold all 4,096 tokens so far.
  EXPECT_EQ(pool.total_blocks() - pool.available_blocks(), 2 * 32 + 9 + 3);
}

TEST(PrefixReuse, IsExactAtResumePointsAndAtTheEndsOfPromptsAndReplies) {
  SimulatedEngine engine(rtx_3090());
  const Tokens start = text(2501, 0);
  const Tokens prompt = start + text(1499, 1);
  const Tokens whole = engine.complete(ask(prompt, 1300, {2501})).tokens;
  EXPECT_EQ(engine.complete(ask(whole + text(50, 2), 1)).cached_tokens, 4000 + 1300 - 1);
  EXPECT_EQ(engine.complete(ask(prompt, 1)).cached_tokens, 3999);
  EXPECT_EQ(engine.complete(ask(Tokens(prompt.begin(), prompt.end() - 60) + text(99, 3), 1)).cached_tokens, 3940);
  EXPECT_EQ(engine.complete(ask(start + text(50, 4), 1)).cached_tokens, 2501);
}

TEST(PrefixReuse, LearnsWherePromptsDiverge) {
  SimulatedEngine engine(rtx_3090());
  const Tokens tools = text(3003, 0);
  for (int user = 1; user <= 4; ++user)
    EXPECT_EQ(engine.complete(ask(tools + text(1500, user), 1)).cached_tokens, user <= 2 ? 0 : 3003);
}

TEST(PrefixReuse, PromptsThatArriveTogetherComputeWhatTheyShareOnce) {
  SimulatedEngine engine(rtx_3090());
  for (int user = 1; user <= 4; ++user) engine.submit(ask(text(3003, 0) + text(1500, user), 20));
  engine.finish_all();
  for (int id = 1; id < 4; ++id) EXPECT_EQ(engine.record(id).prefilled_rows, 1500);
}

TEST(PrefixReuse, ShortPromptsWaitAStepForWhatTheyShareAndThenGoTogether) {
  SimulatedEngine engine(large_card());
  const Tokens system = text(200, 0);
  for (const int user : {1, 1, 2, 3}) engine.submit(ask(system + text(70, user), 1));
  engine.submit(ask(text(30, 9), 1));
  EXPECT_EQ(engine.step().rows(), 270 + 30);
  EXPECT_EQ(engine.step().rows(), 1 + 70 + 70);
  EXPECT_EQ(engine.open(), 0);
}

TEST(PrefixReuse, AShortPromptWaitsForThePrefixThatALongOneIsComputing) {
  SimulatedEngine engine(large_card());
  engine.submit(ask(text(3003, 0) + text(9000, 1), 1));
  EXPECT_EQ(engine.complete(ask(text(3003, 0) + text(100, 2), 1)).prefilled_rows, 100);
}

TEST(PrefixReuse, NeverCrossesSaltsAndCanBeForgotten) {
  SimulatedEngine engine(rtx_3090());
  Request request = ask(text(500, 0), 1);
  engine.complete(request);
  request.cache_salt = "pepper";
  EXPECT_EQ(engine.complete(request).cached_tokens, 0);
  EXPECT_EQ(engine.complete(request).cached_tokens, 499);
  engine.scheduler().forget_prefixes();
  EXPECT_EQ(engine.complete(request).cached_tokens, 0);
}

TEST(PrefixReuse, ARequestOfTheFullLengthReusesItsPrefixWithNoBlockToSpare) {
  for (const int host_blocks : {163, 0}) {
    SimulatedEngine engine(rtx_3090(6000, host_blocks));
    const Tokens prompt = text(5990, 0);
    engine.complete(ask(prompt, 3));
    const SimulatedEngine::Record& again = engine.complete(ask(prompt + text(5, 1), 100));
    EXPECT_EQ(again.cached_tokens, 5990);
    EXPECT_EQ(again.tokens.size(), 6000);
  }
}

TEST(PrefixReuse, AConversationOutlastsSideRequestsThatFillTheCardAndTheHost) {
  SimulatedEngine engine(rtx_3090());
  Tokens history;
  for (int turn = 0; turn < 12 && !HasFailure(); ++turn) {
    const auto known = static_cast<int>(history.size());
    history = history + text(4100, turn);
    // As with Gemma's template, the next turn's prompt will omit these four opening tokens and the generated reply.
    const Request request = ask(history + text(4, 99), 100, {static_cast<int>(history.size())});
    EXPECT_EQ(engine.complete(request).cached_tokens, known) << "turn " << turn;
    for (int side = 0; side < 6; ++side) engine.complete(ask(text(1500, 100 + 10 * turn + side), 10));
  }
  EXPECT_GT(engine.loads, 500);
}

TEST(PrefixReuse, EmptyingTheCardSparesPrefixesThatAreOnTheHost) {
  SimulatedEngine engine(
      {.layers = {hashing_layer(2, 0)}, .limits = {2, 64, 1, 16}, .max_length = 3000, .host_blocks = 1000});
  engine.complete(ask(text(500, 0), 1));
  for (const uint32_t seed : {1, 2}) engine.complete(ask(text(2990, seed), 1));
  PageCache& cache = engine.scheduler().cache();
  while (cache.pool().idle_blocks() > 0) ASSERT_TRUE(cache.prefixes().evict_some(/*only_on_card=*/true));
  EXPECT_EQ(engine.complete(ask(text(501, 0), 1)).cached_tokens, 500);
}

TEST(PrefixReuse, ALargeSideRequestCostsAConversationOnlyItsEarlierTurn) {
  SimulatedEngine engine(rtx_3090(58'000, 70));
  const Tokens history = engine.complete(ask(text(44'000, 0), 1)).tokens + text(4000, 1);
  engine.complete(ask(history, 1));
  engine.complete(ask(text(6000, 2), 1));
  for (int side = 3; side < 6; ++side) engine.complete(ask(text(1500, side), 1));
  EXPECT_EQ(engine.complete(ask(history + text(100, 9), 1)).cached_tokens, history.size());
}

TEST(PrefixReuse, TwoConversationsTakeTurnsOnACardThatHoldsOne) {
  SimulatedEngine engine(rtx_3090(58'000, 130));
  std::array histories{text(40'000, 0), text(16'000, 1)};
  for (const Tokens& history : histories) engine.complete(ask(history, 1));
  for (int turn = 0; turn < 8; ++turn) {
    Tokens& history = histories[turn % 2];
    const size_t known = history.size();
    history = history + text(3000, 2 + turn);
    EXPECT_EQ(engine.complete(ask(history, 1)).cached_tokens, known) << "turn " << turn;
  }
}

TEST(PrefixReuse, AToolLoopKeepsThePointAtWhichItsTurnBegan) {
  SimulatedEngine engine(rtx_3090(30'000, 100));
  const Tokens start = text(4000, 0);
  Tokens history = start;
  for (int call = 1; call <= 10; ++call) history = engine.complete(ask(history + text(1200, call), 50, {4000})).tokens;
  EXPECT_EQ(engine.complete(ask(start + text(300, 99), 1)).cached_tokens, 4000);
}

TEST(PrefixReuse, AnAbandonedConversationMakesWayInTheEnd) {
  SimulatedEngine engine(rtx_3090(10'000, 0));
  const Request request = ask(text(8000, 0), 1);
  engine.complete(request);
  for (int side = 1; side <= 100; ++side) engine.complete(ask(text(100, side), 1));
  EXPECT_EQ(engine.complete(request).cached_tokens, 0);
}

// The proportions of Qwen3.5-27B's cache in 4 bits, with a drafter's window: a recurrent state is as large as 13,000
// tokens' keys and values. `states` is how many more fit on the card beside a sequence of `max_length`.
constexpr int kStateBlocks = 12;
SimulatedSetup hybrid(int max_length, int states, int host_states = 0) {
  std::vector layers(kStateBlocks, hashing_state(2100));
  layers.insert(layers.end(), {hashing_layer(1, 0), hashing_layer(1, 256)});
  return {.layers = layers,
          .limits = {32, 2048, 128, 32},
          .max_length = max_length,
          .spare_blocks = states * kStateBlocks,
          .host_blocks = host_states * kStateBlocks};
}

TEST(SavedStates, ResumeAtTheEndOfAReplyThatStopsOrIsCancelledWhileARoundIsQueued) {
  SimulatedEngine engine(hybrid(3000, 20));
  for (int turn = 0; turn < 20; ++turn) {
    Request request = ask(text(200, turn), 2000);
    if (turn % 2 == 0) request.stop_tokens = text(20, turn);
    const RequestId id = engine.submit(request);
    for (int steps = 0; engine.open() > 0 && (turn % 2 == 0 || steps < 5); ++steps) engine.step();
    engine.cancel(id);
    const Tokens whole = engine.record(id).tokens;
    EXPECT_EQ(engine.complete(ask(whole + text(50, 99), 1)).cached_tokens, whole.size() - 1);
  }
  EXPECT_GT(engine.discarded_rounds, 10);
}

TEST(SavedStates, WorkAtResumePointsAndInAPromptsLastTokens) {
  SimulatedEngine engine(hybrid(3000, 20));
  const Tokens start = text(501, 0);
  const Tokens prompt = start + text(499, 1);
  engine.submit(ask(prompt, 100, {501, 998}));
  EXPECT_EQ(engine.step().rows(), 501);
  EXPECT_EQ(engine.step().rows(), 499);
  engine.finish_all();
  EXPECT_EQ(engine.copies, 2 * kStateBlocks);
  EXPECT_EQ(engine.complete(ask(prompt, 1)).cached_tokens, 999);
  EXPECT_EQ(engine.complete(ask(Tokens(prompt.begin(), prompt.end() - 8) + text(99, 3), 1)).cached_tokens, 992);
  EXPECT_EQ(engine.complete(ask(start + text(50, 4), 1)).cached_tokens, 501);
}

TEST(SavedStates, LearnWherePromptsDiverge) {
  SimulatedEngine engine(hybrid(3000, 20));
  for (int user = 1; user <= 4; ++user)
    EXPECT_EQ(engine.complete(ask(text(603, 0) + text(20, user), 1)).cached_tokens, user <= 2 ? 0 : 603);
}

TEST(SavedStates, LetSeveralChoicesReadTheirPromptOnce) {
  SimulatedEngine engine(hybrid(3000, 20));
  for (int choice = 0; choice < 4; ++choice) engine.submit(ask(text(900, 0), 50));
  EXPECT_EQ(engine.step().rows(), 900);
  EXPECT_EQ(engine.step().entries.size(), 1);
  EXPECT_EQ(engine.step().rows(), 3);
  engine.finish_all();
}

TEST(SavedStates, BoundWhatAnEditOfALongPromptReadsAgain) {
  const Tokens prompt = text(12'000, 0);
  for (const int after_edit : {30, 600, 2500}) {
    SimulatedEngine engine(hybrid(13'000, 6));
    engine.complete(ask(prompt, 2));
    EXPECT_EQ(engine.copies, 4 * kStateBlocks) << "three fallback points and the prompt's end";
    const Tokens edited = Tokens(prompt.begin(), prompt.end() - after_edit) + text(after_edit, 1);
    EXPECT_LE(engine.complete(ask(edited, 1)).prefilled_rows, std::max(512, 4 * after_edit) + 128);
  }
}

TEST(SavedStates, NeverCutAnImage) {
  SimulatedEngine engine(hybrid(3000, 20));
  Request request = ask(text(2000, 0), 1, {120});
  request.images = {{.first = 100, .columns = 8, .rows = 8}, {.first = 1380, .columns = 8, .rows = 8}};
  engine.submit(request);
  EXPECT_EQ(engine.step().rows(), 1380);
  EXPECT_EQ(engine.step().rows(), 620);
}

TEST(SavedStates, OfShortRequestsAreDroppedRatherThanMovedToTheHost) {
  SimulatedEngine engine(hybrid(3000, 2, 20));
  const Tokens history = engine.complete(ask(text(1000, 0), 1)).tokens;
  for (int side = 1; side <= 20; ++side) engine.complete(ask(text(100, side), 20));
  EXPECT_EQ(engine.spills, 0);
  EXPECT_EQ(engine.complete(ask(history, 1)).cached_tokens, 1000);
}

TEST(SavedStates, ServeAConversationThatFillsTheCard) {
  for (const int host_states : {0, 3}) {
    SimulatedEngine engine(hybrid(4000, 0, host_states));
    const Tokens prompt = text(3700, 0);
    const Tokens whole = engine.complete(ask(prompt, 100)).tokens;
    EXPECT_EQ(engine.loads, 0);
    EXPECT_EQ(engine.complete(ask(whole + text(50, 1), 20)).cached_tokens, whole.size() - 1);
    // Only the host has room for the state at the first prompt's end.
    EXPECT_EQ(engine.complete(ask(prompt, 1)).cached_tokens, host_states > 0 ? 3699 : 0);
  }
}

TEST(SavedStates, LetAConversationThatDropsItsReasoningOutlastSideRequests) {
  SimulatedEngine engine(hybrid(12'000, 1, 4));
  Tokens history;
  for (int turn = 0; turn < 8 && !HasFailure(); ++turn) {
    const auto known = static_cast<int>(history.size());
    history = history + text(1400, turn);
    const Request request = ask(history + text(2, 99), 200, {static_cast<int>(history.size())});
    EXPECT_EQ(engine.complete(request).cached_tokens, known) << "turn " << turn;
    for (int side = 0; side < 4; ++side) engine.complete(ask(text(300, 100 + 10 * turn + side), 10));
  }
  EXPECT_GT(engine.spills, 10 * kStateBlocks);
}

}  // namespace
}  // namespace ampflash
