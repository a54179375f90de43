// Runs the round planner on a simulated RTX 3090 with Qwen's 35B-A3B, where each row may bring in more experts to read.
#include <gtest/gtest.h>

#include <algorithm>
#include <bitset>
#include <list>
#include <random>

#include "scheduler/round_planner.h"
#include "simulated_drafts.h"

namespace ampflash {
namespace {

constexpr int kVocabSize = 100;
constexpr int kExperts = 256;
constexpr int kChosen = 8;
constexpr double kBandwidth = 850e9;
constexpr double kDenseBytes = 1.15e9;
constexpr double kExpertBytes = 0.065e9;
constexpr double kOverhead = 1e-3;

double seconds_per_byte(int rows) { return std::max(1.0, rows / 18.0) / kBandwidth; }

struct SimulatedDrafter {
  DrafterLimits limits;
  double bytes = 0;
  double overhead = 0.15e-3;  // of each pass
};

const SimulatedDrafter kMtp{{.depth = 8, .trees = true, .reruns_nodes = true}, 0.14e9};
const SimulatedDrafter kMtpChains{{.depth = 4, .reruns_nodes = true}, 0.14e9};
const SimulatedDrafter kDFlash{{.depth = 15, .block_rows = 16, .trees = true}, 0.35e9};

// Routes rows, of which each keeps an expert of the one before it in its sequence with the chance `stickiness`.
int distinct_experts(int sequences, int rows, double stickiness, std::mt19937& random) {
  std::bitset<kExperts> read;
  for (int sequence = 0; sequence < sequences; ++sequence) {
    std::array<size_t, kChosen> chosen{};
    for (int row = sequence; row < rows; row += sequences) {
      for (int place = 0; place < kChosen; ++place) {
        if (row == sequence || !std::bernoulli_distribution(stickiness)(random))
          chosen[place] = random() % (kExperts / kChosen) * kChosen + place;
        read.set(chosen[place]);
      }
    }
  }
  return static_cast<int>(read.count());
}

struct Scenario {
  SimulatedDrafter drafter;
  double accuracy = 0;  // the chance that a draft is right if those before it were
  double stickiness = 0.6;
  int streams = 1;
  int tree_rows = 0;  // if not 0, the planner has no choice

  // Serves batches of short replies, one after the other, until each stream has had 2,000 tokens or all together 6,000.
  [[nodiscard]] double tokens_per_second() const {
    constexpr int kReplyTokens = 200;
    RoundPlanner planner(drafter.limits, kVocabSize, 0);
    planner.set_costs(costs());
    std::mt19937 random(1);
    double seconds = 0;
    int tokens = 0;
    for (int batch = 0; tokens < std::min(2000 * streams, 6000); ++batch) {
      std::list<Sequence> running;
      for (int index = 0; index < streams; ++index) {
        const Request request{.id = batch * streams + index, .prompt = {1}, .max_tokens = 1, .tree_rows = tree_rows};
        running.emplace_back(request, kVocabSize, 1024);
      }
      while (!running.empty()) {
        seconds += run_round(planner, running, random, tokens);
        running.remove_if([](const Sequence& sequence) { return sequence.computed >= kReplyTokens; });
      }
    }
    return tokens / seconds;
  }

  [[nodiscard]] RoundCosts costs() const {
    RoundCosts costs{.weights_per_byte = 1.94,
                     .target_bytes = kDenseBytes + kChosen * kExpertBytes,
                     .drafter_bytes = drafter.bytes,
                     .seconds_per_target_expert = kExpertBytes / kBandwidth,
                     .expert_spread = {kExperts, kChosen},
                     .target_overhead = kOverhead,
                     .drafter_overhead = drafter.overhead};
    std::ranges::transform(kTimedRows, costs.seconds_per_byte.begin(), seconds_per_byte);
    return costs;
  }

  double run_round(RoundPlanner& planner, std::list<Sequence>& running, std::mt19937& random, int& tokens) const {
    Step step;
    for (Sequence& sequence : running) step.entries.push_back({&sequence, drafter.limits.lookahead()});
    const Round round = planner.plan(step, false);
    const int count = round.sequences();
    const DraftWork draft = draft_work(drafter.limits, count, round.shape.rows);
    const int depth = drafter.limits.is_autoregressive() ? draft.passes : drafter.limits.depth;
    for (int index = 0; const auto& [sequence, lookahead] : round.step.entries) {
      const int rows = ceil_div(round.shape.rows - index++, count);
      const Acceptance acceptance = accept_chain(std::min(rows, 1 + depth), accuracy, random);
      planner.note_acceptance(sequence->request().id, rows, acceptance);
      sequence->computed += acceptance.count;
      tokens += acceptance.count;
    }
    const int experts = distinct_experts(count, round.shape.rows, stickiness, random);
    planner.note_experts(round, round.shape.rows, experts);
    const double drafting = draft.passes * (drafter.overhead + drafter.bytes * seconds_per_byte(draft.rows));
    return kOverhead + kDenseBytes * seconds_per_byte(round.shape.rows) + experts * kExpertBytes / kBandwidth +
           (round.drafts() ? drafting : 0);
  }
};

// What may be lost is the 1% of the time spent on trying drafts again, and a dozen rounds at the start.
TEST(ExpertBudget, APoorDrafterCostsNextToNothing) {
  for (const int streams : {1, 4}) {
    for (const double stickiness : {0.0, 0.6}) {
      const double plain = Scenario{{}, 0, stickiness, streams}.tokens_per_second();
      for (const SimulatedDrafter& drafter : {kMtp, kMtpChains, kDFlash}) {
        for (const double accuracy : {0.0, 0.2, 0.4}) {
          EXPECT_GT((Scenario{drafter, accuracy, stickiness, streams}.tokens_per_second()), 0.975 * plain)
              << streams << " streams, " << stickiness << " sticky, depth " << drafter.limits.depth << ", " << accuracy;
        }
      }
    }
  }
}

// On two cards, vLLM's fixed chains of MTP drafts made this model much slower, although 81% of them were right.
TEST(ExpertBudget, GoodDraftsAreLeftOutIfAllReducesMakeThemTooSlow) {
  SimulatedDrafter slow = kMtpChains;
  slow.overhead = 4e-3;
  EXPECT_GT((Scenario{slow, 0.81}.tokens_per_second()), 0.975 * Scenario{}.tokens_per_second());
}

TEST(ExpertBudget, ComesCloseToTheBestFixedTreeWhateverTheRouting) {
  for (const SimulatedDrafter& drafter : {kMtp, kDFlash}) {
    for (const double stickiness : {0.0, 0.6, 0.95}) {
      for (const double accuracy : {0.6, 0.9}) {
        double best = 0;
        for (const int rows : {2, 4, 8, 16, 32})
          best = std::max(best, Scenario{drafter, accuracy, stickiness, 1, rows}.tokens_per_second());
        EXPECT_GT((Scenario{drafter, accuracy, stickiness}.tokens_per_second()), 0.9 * best)
            << stickiness << " sticky, depth " << drafter.limits.depth << ", " << accuracy;
      }
    }
  }
}

TEST(ExpertSpread, LearnsRowsOfOneSequenceApartFromRowsOfSeveral) {
  for (const double stickiness : {0.0, 0.6, 0.9}) {
    std::mt19937 random(1);
    const auto mean_experts = [&](int sequences, int rows) {
      constexpr int kLayers = 40;
      double sum = 0;
      for (int layer = 0; layer < kLayers; ++layer) sum += distinct_experts(sequences, rows, stickiness, random);
      return sum / kLayers;
    };
    ExpertSpread spread(kExperts, kChosen);
    for (int round = 0; round < 20; ++round) {
      spread.learn(1, 8, mean_experts(1, 8));
      spread.learn(4, 4, mean_experts(4, 4));
    }
    EXPECT_NEAR(spread.extra_experts(1, 1), 0, 1e-9);
    for (const auto& [sequences, rows] : {std::pair{1, 4}, {1, 16}, {8, 8}, {4, 32}}) {
      const double seen = mean_experts(sequences, rows);
      EXPECT_NEAR(kChosen + spread.extra_experts(sequences, rows), seen, 0.2 * seen) << sequences << ", " << rows;
    }
  }
}

}  // namespace
}  // namespace ampflash
