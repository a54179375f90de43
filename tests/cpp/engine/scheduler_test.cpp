// The scheduler and the cache against a model of memory: each slot remembers whose position was last written to it.
#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

#include "cache/memory_plan.h"
#include "core/errors.h"

namespace ampflash {
namespace {

constexpr int kMaxLength = 1500;
constexpr int kVocabSize = 16;

class Simulation {
 public:
  explicit Simulation(uint32_t seed)
      : random_(seed),
        limits_{between(1, 6), between(40, 300), between(1, 40), between(1, 16)},
        layout_({{4, 64, between(1, 130)}, {1, 64, 0}, {1, 64, between(131, 200)}}, kMaxLength + limits_.lookahead,
                limits_.max_chunk),
        scheduler_(layout_, {.blocks = fewest_blocks() + between(0, 12)}, limits_) {}

  void run() {
    int unsent = 12;
    for (int steps = 0; unsent > 0 || !open_.empty(); ++steps) {
      ASSERT_LT(steps, 100'000) << "no progress";
      if (unsent > 0 && between(0, 9) == 0) submit(--unsent);
      if (!open_.empty() && between(0, 1500) == 0)
        close(std::next(open_.begin(), between(0, 99) % std::ssize(open_))->first);
      const std::optional<Step> step = scheduler_.next();
      ASSERT_EQ(step.has_value(), !open_.empty());
      ASSERT_LE(scheduler_.running(), limits_.max_running);
      if (step) execute(*step);
      if (::testing::Test::HasFailure()) return;
    }
    EXPECT_EQ(scheduler_.pool().free_blocks(), scheduler_.pool().total_blocks());
  }

  [[nodiscard]] int64_t preemptions() const { return scheduler_.preemptions(); }

 private:
  using Owner = std::pair<RequestId, int>;

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }

  // The smallest cache for which the plan would advertise kMaxLength.
  int fewest_blocks() {
    const MemoryNeeds needs{0, 0, kMaxLength, limits_.max_running, limits_.lookahead, limits_.min_chunk};
    for (int blocks = 1;; ++blocks) {
      try {
        const MemoryOptions options{kMaxLength, 1, 0, blocks * layout_.block_bytes()};
        return plan_memory({{"", true, 1L << 40, 1L << 40}}, options, needs, layout_).blocks;
      } catch (const Error&) {
        continue;
      }
    }
  }

  void submit(RequestId id) {
    const Request request{id, std::vector<TokenId>(between(1, id % 2 == 0 ? kMaxLength - 1 : 100)),
                          between(1, 3 * kMaxLength)};
    open_[id] = std::min<int>(kMaxLength, static_cast<int>(request.prompt.size()) + request.max_tokens);
    scheduler_.add({request, kVocabSize, kMaxLength});
  }

  void close(RequestId id) {
    scheduler_.remove(id);
    open_.erase(id);
  }

  // Visits the slots of the positions from `first(group)` up to `end`, through the table that a kernel would get.
  template <typename First, typename Visit>
  void for_slots(const Sequence& sequence, const First& first, int end, const Visit& visit) {
    std::vector<int32_t> table(layout_.table_size(), -1);
    sequence.pages.write_table(layout_, table.data());
    for (const CacheGroup& group : layout_.groups()) {
      for (int position = first(group); position < end; ++position) {
        const int32_t block = table[group.table_offset + (position / group.page_tokens & (group.table_size - 1))];
        ASSERT_GE(block, 0);
        Block& content = memory_[block];
        if (content.window != group.window) content = {group.window, std::vector<Owner>(group.page_tokens, {-1, -1})};
        visit(content.slots[position % group.page_tokens], Owner{sequence.request().id, position});
      }
    }
  }

  void execute(const Step& step) {
    const int rows = step.is_round() ? limits_.lookahead : step.prefill_rows;
    ASSERT_LE(step.prefill_rows, limits_.max_chunk);
    for (const Sequence* sequence : step.sequences) {
      for_slots(
          *sequence, [&](const CacheGroup&) { return sequence->computed; }, sequence->computed + rows,
          [](Owner& slot, Owner owner) { slot = owner; });
    }
    for (Sequence* sequence : step.sequences) {
      const auto first_read = [&](const CacheGroup& group) {
        return group.window == 0 ? 0 : std::max(0, sequence->computed - group.window + 1);
      };
      for_slots(*sequence, first_read, sequence->computed + rows,
                [](Owner& slot, Owner owner) { ASSERT_EQ(slot, owner); });
      scheduler_.advance(*sequence, step.is_round() ? between(1, rows) : rows);
      emit(*sequence);
    }
  }

  void emit(Sequence& sequence) {
    while (sequence.length() <= sequence.computed) {
      sequence.decoding = true;
      if (sequence.append(0) == Finish::kNotYet) continue;
      EXPECT_EQ(sequence.length(), open_.at(sequence.request().id));
      close(sequence.request().id);
      return;
    }
  }

  struct Block {
    int window = -1;
    std::vector<Owner> slots;
  };

  std::mt19937 random_;
  SchedulerLimits limits_;
  CacheLayout layout_;
  Scheduler scheduler_;
  std::map<RequestId, int> open_;  // the length at which each must end
  std::map<int32_t, Block> memory_;
};

TEST(Scheduler, EveryRequestEndsAndReadsOnlyWhatItWroteOnTheSmallestCaches) {
  int64_t preemptions = 0;
  for (uint32_t seed = 0; seed < 60 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Simulation simulation(seed);
    simulation.run();
    preemptions += simulation.preemptions();
  }
  EXPECT_GT(preemptions, 20) << "the caches were meant to run full";
}

TEST(Scheduler, ShortRequestsWaitRatherThanPreemptEachOther) {
  const CacheLayout layout({{16, 256, 1024}, {1, 256, 0}}, 8192, 2048);
  Scheduler scheduler(layout, {.blocks = 88}, {128, 2048, 256, 1});
  for (RequestId id = 0; id < 16; ++id) scheduler.add({{id, std::vector<TokenId>(40), 500}, kVocabSize, 8192});
  int most_running = 0;
  while (const std::optional<Step> step = scheduler.next()) {
    most_running = std::max(most_running, scheduler.running());
    for (Sequence* sequence : step->sequences) {
      scheduler.advance(*sequence, std::max(1, step->prefill_rows));
      sequence->decoding = true;
      if (sequence->append(0) != Finish::kNotYet) scheduler.remove(sequence->request().id);
    }
  }
  EXPECT_EQ(scheduler.preemptions(), 0);
  EXPECT_EQ(most_running, 88 / (17 + 2));
}

TEST(Scheduler, ALongPromptTakesTurnsWithOtherStreams) {
  const CacheLayout layout({{1, 64, 0}}, 8192, 4096);
  Scheduler scheduler(layout, {.blocks = 1000}, {4, 4096, 256, 1});
  scheduler.add({{1, {0}, 100}, kVocabSize, 8192});
  Sequence& stream = *scheduler.next().value_or(Step{}).sequences.at(0);
  scheduler.advance(stream, 1);
  stream.decoding = true;
  scheduler.add({{2, std::vector<TokenId>(5000), 1}, kVocabSize, 8192});

  std::vector<int> prefill_rows;
  for (int turn = 0; turn < 4; ++turn) {
    const Step step = scheduler.next().value_or(Step{});
    scheduler.advance(*step.sequences.at(0), std::max(1, step.prefill_rows));
    prefill_rows.push_back(step.prefill_rows);
  }
  EXPECT_EQ(prefill_rows, (std::vector{0, 512, 0, 512}));
}

}  // namespace
}  // namespace ampflash
