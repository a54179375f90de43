#include "backend/devices.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "core/thread_pool.h"
#include "models/sharding.h"

namespace ampflash {
namespace {

constexpr int64_t kMiB = 1 << 20;

TEST(Devices, UnequalCardsPlanTheirLaunchesAlike) {
  const std::vector<Card> visible{
      {"RTX 4090", {8, 9}, 0, 128}, {"RTX 3060", {8, 6}, 0, 28}, {"RTX 3090", {8, 6}, 0, 82}};
  EXPECT_EQ(common_multiprocessors({0, 2}, visible), 82);
  EXPECT_EQ(common_multiprocessors({2, 0}, visible), 82);
  EXPECT_EQ(common_multiprocessors({0, 0}, visible), 128);
}

TEST(Devices, OnlyASharedCardKeepsSpareMemory) {
  EXPECT_EQ(spare_bytes(300 * kMiB, false, false), 0);
  EXPECT_EQ(spare_bytes(530 * kMiB, false, false), 0);
  EXPECT_EQ(spare_bytes(400 * kMiB, /*drives_display=*/true, false), 1024 * kMiB);
  EXPECT_EQ(spare_bytes(1300 * kMiB, false, false), 1024 * kMiB);
  EXPECT_EQ(spare_bytes(300 * kMiB, false, /*under_wsl=*/true), 1536 * kMiB);
}

TEST(Devices, AnEmulated3090IsNeverLargerThanItsCard) {
  const Card large = limited_to_rtx_3090({"H100", {9, 0}, 81000 * kMiB, 132});
  EXPECT_EQ(large.total_bytes, 24126 * kMiB);
  EXPECT_EQ(large.multiprocessors, 82);
  EXPECT_NE(large.name, "H100");
  const Card small = limited_to_rtx_3090({"RTX 3060", {8, 6}, 12000 * kMiB, 28});
  EXPECT_EQ(small.total_bytes, 12000 * kMiB);
  EXPECT_EQ(small.multiprocessors, 28);
}

TEST(Devices, RanksGetEqualSharesOrAnError) {
  const Range last = share_of(704, {3, 4});
  EXPECT_EQ(std::pair(last.first, last.count), std::pair(528, 176));
  EXPECT_THROW(share_of(704, {0, 3}), Error);
}

// Limits the address space so that only a few threads get a stack, and exits with 0 if the pool reports that.
void start_too_many_threads() {
  alarm(20);
  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlim_t bytes = pages * getpagesize() + 64 * kMiB;
  const rlimit limit{bytes, bytes};
  setrlimit(RLIMIT_AS, &limit);
  try {
    const ThreadPool pool(1000);
  } catch (const Error& error) {
    std::cerr << error.what();
    _exit(0);
  }
}

TEST(ThreadPoolDeathTest, RefusedThreadsAreAnErrorAndNotAHang) {
  EXPECT_EXIT(start_too_many_threads(), ::testing::ExitedWithCode(0), "started only [0-9]+ of 1000 threads");
}

}  // namespace
}  // namespace ampflash
