#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "backend/copy_all_reduce.h"
#include "backend/host_all_reduce.h"
#include "backend/nccl_collective.h"
#include "backend/ranks.h"
#include "every_backend.h"

namespace ampflash::testing {
namespace {

constexpr int64_t kSize = 16L * 5376;
constexpr int kNoCard = 77;

// Checks all-reduce and all-gather four times on new values: asynchronous, eager, recorded as a graph, and replayed.
// The values are small integers, so every sum is exact.
void exchange(Backend& backend, Collective& collective, Shard shard) {
  const auto value_of = [](int rank, int64_t index, int repeat) {
    return static_cast<float>((index + repeat) % 13 * (rank + 1));
  };
  const auto sums = upload(backend, std::vector<Bf16>(2 * kSize));
  const auto parts = upload(backend, std::vector<Bf16>(shard.count * kSize));
  const auto body = [&] {
    collective.all_reduce(sums.get(), kSize, false);
    collective.all_reduce(sums.get() + kSize, kSize, true);
    collective.all_gather(parts.get(), kSize * sizeof(Bf16));
  };
  for (int repeat = 0; repeat < 4; ++repeat) {
    std::vector<Bf16> own(kSize);
    for (int64_t i = 0; i < kSize; ++i) own[i] = to_bf16(value_of(shard.index, i, repeat));
    for (Bf16* destination : {sums.get(), sums.get() + kSize, parts.get() + shard.index * kSize}) {
      backend.copy(destination, own.data(), kSize * sizeof(Bf16));
    }
    if (repeat == 0) {
      collective.start_all_reduce(sums.get(), kSize, 0);
      collective.start_all_reduce(sums.get() + kSize, kSize, 1);
      collective.finish_all_reduce(0);
      collective.finish_all_reduce(1);
      collective.all_gather(parts.get(), kSize * sizeof(Bf16));
    } else if (repeat == 1) {
      body();
    } else {
      backend.replay({}, body);
    }
    const std::vector<Bf16> summed = sums.read();
    const std::vector<Bf16> gathered = parts.read();
    const int rank_sum = shard.count * (shard.count + 1) / 2;
    int wrong = 0;
    for (int64_t i = 0; i < std::ssize(summed); ++i) {
      wrong += to_float(summed[i]) != value_of(rank_sum - 1, i % kSize, repeat) ? 1 : 0;
    }
    for (int64_t i = 0; i < std::ssize(gathered); ++i) {
      wrong += to_float(gathered[i]) != value_of(static_cast<int>(i / kSize), i % kSize, repeat) ? 1 : 0;
    }
    EXPECT_EQ(wrong, 0) << "repeat " << repeat;
  }
  backend.forget_graphs();
}

Placement sharing(Target target, int ranks) {
  return {.devices = std::vector(ranks, target == Target::kCpu ? kCpuDevice : 0)};
}

TEST_P(EveryBackend, RanksOnOneDeviceExchange) {
  for (const char* deferred : {"0", "1"}) {
    const ScopedVariable variable("AMPFLASH_TEST_DEFERRED_CPU", deferred);
    for (const int count : {1, 2, 4}) {
      Ranks ranks(sharing(GetParam(), count), kSize);
      ranks.on_each([](Rank& rank) { exchange(*rank.backend, *rank.collective, rank.shard); });
    }
  }
}

TEST_P(EveryBackend, OneRanksFailureEndsTheOthersWaiting) {
  Ranks ranks(sharing(GetParam(), 4), kSize);
  const auto task = [](Rank& rank) {
    if (rank.shard.index == 2) throw InvalidRequest("the cause");
    rank.collective->all_reduce(nullptr, kSize, false);
  };
  EXPECT_THROW(ranks.on_each(task), InvalidRequest);
}

// Ranks with a stream each on one card, so that their kernels run concurrently, as they would on separate cards.
struct HostAllReduceRanks {
  explicit HostAllReduceRanks(int count) : team(count), threads(count), collectives(count) {
    for (int rank = 0; rank < count; ++rank) {
      backends.push_back(
          std::make_unique<CudaBackend>(CudaRank{.stream = make_stream(0), .team = &team, .rank = rank}));
    }
    const auto buffers = std::make_shared<HostAllReduceBuffers>(*backends[0], count, 8 * kSize);
    threads.on_each_thread(
        [&](int rank) { collectives[rank] = std::make_unique<HostAllReduce>(*backends[rank], buffers, nullptr); });
  }

  Team team;
  ThreadPool threads;
  std::vector<std::unique_ptr<CudaBackend>> backends;
  std::vector<std::unique_ptr<HostAllReduce>> collectives;
};

TEST(CudaHostAllReduce, AddsMessagesOfChangingSizesFromAGraph) {
  if (!has_card()) END_FOR_LACK_OF_A_CARD();
  for (const int count : {2, 4}) {
    HostAllReduceRanks ranks(count);
    const std::array<int64_t, 5> ends{8, 5376, 5376 + 8 * kSize, 5400 + 8 * kSize, 5400 + 9 * kSize};
    std::vector<DeviceArray<Bf16>> data;
    data.reserve(count);
    for (const auto& backend : ranks.backends) data.push_back(upload(*backend, std::vector<Bf16>(ends.back())));
    for (int repeat = 0; repeat < 3; ++repeat) {
      std::mt19937 random(repeat);
      std::vector<float> sums(ends.back());
      for (const DeviceArray<Bf16>& part : data) {
        std::vector<Bf16> values(sums.size());
        std::ranges::generate(values, [&] { return to_bf16(std::normal_distribution<float>()(random)); });
        std::ranges::transform(sums, values, sums.begin(), [](float sum, Bf16 value) { return sum + to_float(value); });
        part.backend->copy(part.get(), values.data(), values.size() * sizeof(Bf16));
        part.backend->synchronize();
      }
      ranks.threads.on_each_thread([&](int rank) {
        ranks.backends[rank]->replay({}, [&] {
          int64_t first = 0;
          for (const int64_t end : ends) {
            ranks.collectives[rank]->all_reduce(data[rank].get() + first, end - first, true);
            first = end;
          }
        });
        ranks.backends[rank]->synchronize();
      });
      for (const DeviceArray<Bf16>& part : data) {
        EXPECT_TRUE(std::ranges::equal(part.read(), sums,
                                       [](Bf16 found, float sum) { return found.bits == to_bf16(sum).bits; }));
      }
    }
    ranks.threads.on_each_thread([&](int rank) { EXPECT_TRUE(ranks.collectives[rank]->passes_self_test()); });
  }
}

TEST(CudaHostAllReduce, GivesUpOnARankThatNeverComes) {
  if (!has_card()) END_FOR_LACK_OF_A_CARD();
  const HostAllReduceRanks ranks(2);
  const auto data = upload(*ranks.backends[0], std::vector<Bf16>(kSize));
  for (int repeat = 0; repeat < 1000; ++repeat) ranks.collectives[0]->all_reduce(data.get(), kSize, true);
  ranks.backends[0]->synchronize();
  EXPECT_THROW(ranks.collectives[0]->check(), Error);
}

// Keeps two all-reduces in flight with no wait on the host, as prefill does. Each one's input is an earlier sum.
TEST(CudaCopyAllReduce, AddsMessagesInFlightOnBothLanes) {
  if (!has_card()) END_FOR_LACK_OF_A_CARD();
  constexpr int kSums = 6;
  constexpr int64_t kLong = 64 * kSize;
  Team team(2);
  ThreadPool threads(2);
  std::array backends{CudaBackend({.stream = make_stream(0), .team = &team, .rank = 0}),
                      CudaBackend({.stream = make_stream(0), .team = &team, .rank = 1})};
  const auto buffers = std::make_shared<CopyAllReduceBuffers>(backends[0], kLong);
  std::array<std::unique_ptr<CopyAllReduce>, 2> collectives;
  threads.on_each_thread([&](int rank) {
    collectives[rank] = std::make_unique<CopyAllReduce>(backends[rank], buffers, nullptr);
    CopyAllReduce& collective = *collectives[rank];
    EXPECT_TRUE(collective.passes_self_test());
    for (const int64_t second_size : {int64_t{8}, kSize + 8, kLong}) {
      std::vector<Bf16> values(kLong + second_size);
      for (size_t index = 0; index < values.size(); ++index)
        values[index] = to_bf16(static_cast<float>(index % 13 * (rank + 1)));
      const auto data = upload(backends[rank], values);
      for (int sum = 0; sum <= kSums; ++sum) {
        for (const int lane : {0, 1}) {
          if (sum > 0) collective.finish_all_reduce(lane);
          if (sum < kSums)
            collective.start_all_reduce(data.get() + lane * kLong, lane == 0 ? kLong : second_size, lane);
        }
      }
      values = data.read();
      int wrong = 0;
      for (size_t index = 0; index < values.size(); ++index)
        wrong += static_cast<int>(to_float(values[index]) != static_cast<float>(index % 13 * 3 << (kSums - 1)));
      EXPECT_EQ(wrong, 0) << second_size;
    }
  });
}

const char* nccl_library() {
  const char* path = std::getenv("AMPFLASH_TEST_NCCL");
  return path != nullptr ? path : "libnccl.so.2";
}

// NCCL refuses two ranks on one card unless they seem to be on different hosts. So each rank is a process with a host
// id of its own, and they talk over loopback.
[[noreturn]] void be_nccl_rank(Shard shard, const std::array<int, 2>& id_pipe) {
  alarm(120);
  if (!has_card()) _exit(kNoCard);
  setenv("NCCL_HOSTID", concat("rank", shard.index).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_IB_DISABLE", "1", 1);
  EXPECT_NO_THROW({
    NcclGroup group(nccl_library(), shard.count);
    for (int peer = 1; peer < shard.count && shard.index == 0; ++peer) {
      EXPECT_EQ(write(id_pipe[1], group.id.data(), group.id.size()), std::ssize(group.id));
    }
    if (shard.index > 0) {
      EXPECT_EQ(read(id_pipe[0], group.id.data(), group.id.size()), std::ssize(group.id));
    }
    Team team(1);
    CudaBackend backend({.stream = make_stream(0), .team = &team});
    exchange(backend, *make_nccl_collective(backend, group, shard.index, kSize), shard);
  });
  _exit(::testing::Test::HasFailure() ? 1 : 0);
}

// A forked child cannot use CUDA once its parent has, and gtest runs suites named *DeathTest before all others.
TEST(NcclDeathTest, ProcessesOnOneCardExchange) {
  for (const int count : {2, 4}) {
    std::array<int, 2> id_pipe{};
    ASSERT_EQ(pipe(id_pipe.data()), 0);
    for (int index = 0; index < count; ++index) {
      if (fork() == 0) be_nccl_rank({index, count}, id_pipe);
    }
    std::vector<int> codes;
    for (int status = 0; wait(&status) > 0;) codes.push_back(WIFEXITED(status) ? WEXITSTATUS(status) : -1);
    if (codes == std::vector(count, kNoCard)) END_FOR_LACK_OF_A_CARD();
    EXPECT_EQ(codes, std::vector(count, 0));
  }
}

TEST(Nccl, ARankStopsWaitingForOneThatHasFailed) {
  if (!has_card()) END_FOR_LACK_OF_A_CARD();
  Team team(2);
  team.abandon();
  CudaBackend backend({.stream = make_stream(0), .team = &team});
  EXPECT_THROW(make_nccl_collective(backend, NcclGroup(nccl_library(), 2), 0, kSize), TeamAbandoned);
}

}  // namespace
}  // namespace ampflash::testing
