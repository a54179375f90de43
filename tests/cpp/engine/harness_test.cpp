// Tests of the test infrastructure: the deferred CPU back end, and AMPFLASH_TEST_NEEDS_CARD.
#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>

#include "backend/deferred_backend.h"
#include "backend/ranks.h"
#include "every_backend.h"

namespace ampflash::testing {
namespace {

using ::testing::ElementsAre;

class DeferredBackend : public ::testing::Test {
 protected:
  // Queues `total += addend` on the device, then a copy of the total to `destination`.
  void add_and_copy_to(float* destination) const {
    backend->for_cells(1, 1, AddLogits{total.get(), 1, addend.get(), 1});
    backend->copy(destination, total.get(), sizeof(float));
  }

  Team team{1};
  std::unique_ptr<Backend> backend = std::move(make_deferred_backends(team, 1)[0]);
  DeviceArray<float> total = upload(*backend, std::vector{0.0F});
  DeviceArray<float> addend = upload(*backend, std::vector{1.0F});
};

TEST_F(DeferredBackend, RunsWorkOnlyUpToTheAwaitedMark) {
  std::array<float, 2> seen{};
  add_and_copy_to(seen.data());
  backend->mark(Mark::kEvenRound);
  add_and_copy_to(&seen[1]);
  backend->mark(Mark::kOddRound);
  backend->wait(Mark::kDrafts);
  EXPECT_THAT(seen, ElementsAre(0, 0));
  backend->wait(Mark::kEvenRound);
  EXPECT_THAT(seen, ElementsAre(1, 0));
  backend->wait(Mark::kOddRound);
  EXPECT_THAT(seen, ElementsAre(1, 2));
}

TEST_F(DeferredBackend, ReadsPageableMemoryAtOnceAndStagingMemoryLate) {
  const Buffer staging = backend->allocate_staging(2 * sizeof(float));
  float* staged = reinterpret_cast<float*>(staging.get()) + 1;
  float pageable = *staged = 5;
  backend->copy(total.get(), &pageable, sizeof(float));
  backend->copy(addend.get(), staged, sizeof(float));
  pageable = *staged = 7;
  EXPECT_THAT(total.read(), ElementsAre(5));
  EXPECT_THAT(addend.read(), ElementsAre(7));
}

TEST_F(DeferredBackend, ReplaysTheArgumentsThatItRecordedForAKey) {
  std::array<float, 3> seen{};
  backend->replay({.rows = 4}, [&] { add_and_copy_to(seen.data()); });
  backend->replay({.rows = 4}, [&] { add_and_copy_to(&seen[1]); });
  backend->replay({.rows = 4, .branches = true}, [&] { add_and_copy_to(&seen[2]); });
  backend->synchronize();
  EXPECT_THAT(seen, ElementsAre(2, 0, 3));
}

TEST(TestSwitches, TheEnvironmentChoosesTheDeferredBackend) {
  for (const bool deferred : {false, true}) {
    const ScopedVariable variable("AMPFLASH_TEST_DEFERRED_CPU", deferred ? "1" : "0");
    Ranks({.devices = {kCpuDevice}}, 0).on_each([&](Rank& rank) {
      const int one = 1;
      int seen = 0;
      rank.backend->copy(&seen, &one, sizeof(int));
      EXPECT_EQ(seen, deferred ? 0 : 1);
      rank.backend->synchronize();
    });
  }
}

TEST(TestSwitches, AMissingCardFailsATestOnlyOnRequest) {
  for (const bool needed : {false, true}) {
    const ScopedVariable variable("AMPFLASH_TEST_NEEDS_CARD", needed ? "1" : "0");
    ::testing::TestPartResultArray results;
    {
      const ::testing::ScopedFakeTestPartResultReporter intercept(&results);
      report_no_card();
    }
    ASSERT_EQ(results.size(), 1);
    EXPECT_EQ(results.GetTestPartResult(0).fatally_failed(), needed);
    EXPECT_EQ(results.GetTestPartResult(0).skipped(), !needed);
  }
}

}  // namespace
}  // namespace ampflash::testing
