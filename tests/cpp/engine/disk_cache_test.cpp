// The SimulatedEngine checks every key that a step reads, so these tests fail if a wrong page ever comes from the disk.
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <future>

#include "traffic.h"

namespace ampflash {
namespace {

namespace fs = std::filesystem;

class DiskCacheTest : public ::testing::Test {
 protected:
  ~DiskCacheTest() override { fs::remove_all(root); }

  [[nodiscard]] DiskCacheSpec spec(const std::string& identity = "model") const {
    return {.folder = root,
            .limit_bytes = int64_t{1} << 30,
            .identity = identity,
            .min_tokens = kShortestPrefix,
            .urgent_tokens = 8192,
            .bytes_per_hour = int64_t{1} << 40,
            .urgent_bytes_per_hour = int64_t{1} << 40};
  }
  [[nodiscard]] static SimulatedSetup gemma(const DiskCacheSpec& disk) {
    SimulatedSetup setup = rtx_3090(20'000);
    setup.disk = disk;
    return setup;
  }
  // Starts an engine, answers the prompt, and stops cleanly. Returns how many of the prompt's tokens were cached.
  static int run_once(const DiskCacheSpec& disk, const Tokens& prompt, const std::string& salt = "") {
    SimulatedEngine engine(gemma(disk));
    const int cached = engine.complete({.prompt = prompt, .max_tokens = 1, .cache_salt = salt}).cached_tokens;
    engine.disk().flush();
    return cached;
  }

  [[nodiscard]] std::vector<fs::path> files(const std::string& suffix = "") const {
    std::vector<fs::path> found;
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
      if (entry.is_regular_file() && entry.path().string().ends_with(suffix)) found.push_back(entry);
    }
    std::ranges::sort(found);
    return found;
  }
  [[nodiscard]] int64_t used_bytes() const {
    int64_t bytes = 0;
    for (const fs::path& file : files()) bytes += static_cast<int64_t>(fs::file_size(file));
    return bytes;
  }

  fs::path root = fs::temp_directory_path() / concat("ampflash-disk-test-", new_file_id());
};

TEST_F(DiskCacheTest, RandomTrafficReadsOnlyItsOwnKeysAcrossRestarts) {
  int64_t loaded = 0;
  // On a slow disk, more writes are overtaken by an eviction. It then takes more seeds to read back enough tokens.
  for (uint32_t seed = 0; (seed < 24 || loaded <= 20'000) && !HasFailure(); ++seed) {
    ASSERT_LT(seed, 200) << "only " << loaded << " tokens came from the disk";
    SCOPED_TRACE(seed);
    DiskCacheSpec disk = spec(concat(seed));
    if (seed % 4 == 0) disk.limit_bytes = 300 << 10;
    for (int start = 0; start < 2; ++start) {
      RandomTraffic traffic(seed, seed % 2 == 1, disk);
      traffic.run(20);
      if (seed % 3 != 0) traffic.engine.disk().flush();
      loaded += traffic.engine.disk().stats().loaded_tokens;
    }
    fs::remove_all(root);
  }
}

TEST_F(DiskCacheTest, ARestartResumesAtEveryPointThatMemoryWould) {
  const Tokens prompt = text(6000, 0);
  Tokens whole;
  {
    SimulatedEngine engine(gemma(spec()));
    whole = engine.complete(ask(prompt, 300, {2000})).tokens;
    engine.disk().flush();
  }
  const auto first = [&](int length) { return Tokens(whole.begin(), whole.begin() + length) + Tokens{-1, -1}; };
  for (const auto& [shared, cached] : {std::pair{6300, 6299}, {6000, 6000}, {5950, 5950}, {2000, 2000}}) {
    SimulatedEngine engine(gemma(spec()));
    const SimulatedEngine::Record& record = engine.complete(ask(first(shared), 1));
    EXPECT_EQ(record.cached_tokens, cached);
    EXPECT_EQ(record.prefilled_rows, shared + 2 - cached);
  }
}

TEST_F(DiskCacheTest, APrefixThatMemoryEvictedComesBackFromDisk) {
  SimulatedSetup setup = gemma(spec());
  setup.host_blocks = 0;
  SimulatedEngine engine(setup);
  for (const uint32_t seed : {0, 1}) {
    engine.complete(ask(text(19'000, seed), 1));
    engine.settle();
  }
  EXPECT_EQ(engine.complete(ask(text(19'000, 0) + Tokens{1}, 1)).cached_tokens, 19'000);
  EXPECT_GT(engine.disk().stats().loaded_tokens, 18'000);
}

TEST_F(DiskCacheTest, ATurnWritesOnlyItsNewPagesAndASharedOpeningIsReadOnce) {
  const Tokens opening = text(15'000, 0);
  int64_t first_turn = 0;
  {
    SimulatedEngine engine(gemma(spec()));
    engine.complete(ask(opening, 1));
    engine.settle();
    first_turn = engine.disk().stats().written_bytes;
    engine.complete(ask(opening + text(200, 1), 1));
    engine.settle();
    EXPECT_LT(engine.disk().stats().written_bytes - first_turn, first_turn / 5);
  }
  SimulatedEngine engine(gemma(spec()));
  EXPECT_EQ(engine.complete(ask(opening + Tokens{-1}, 1)).cached_tokens, 15'000);
  const int64_t first_read = engine.disk().stats().read_bytes;
  EXPECT_EQ(engine.complete(ask(opening + text(200, 1) + Tokens{-1}, 1)).cached_tokens, 15'200);
  EXPECT_LT(engine.disk().stats().read_bytes - first_read, first_read / 5);
}

TEST_F(DiskCacheTest, SaltsAndIdentitiesStayApartAndFilesArePrivate) {
  const Tokens prompt = text(500, 0);
  const mode_t usual = umask(0);
  EXPECT_EQ(run_once(spec(), prompt, "a"), 0);
  umask(usual);
  EXPECT_EQ(run_once(spec(), prompt, "b"), 0);
  EXPECT_EQ(run_once(spec("other weights"), prompt, "a"), 0);
  EXPECT_EQ(run_once(spec(), prompt, "a"), 499);
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root))
    EXPECT_EQ(entry.status().permissions() & ~fs::perms::owner_all, fs::perms::none) << entry;
}

TEST_F(DiskCacheTest, DamagedTruncatedAndForeignFilesAreNeverUsedAndGetReplaced) {
  const Tokens prompt = text(300, 0);
  run_once(spec("other weights"), prompt);
  const fs::path foreign_page = files(".page").front();
  const fs::path foreign_prefix = files(".prefix").front();
  std::mt19937 random(0);
  const auto replace = [](const fs::path& file, const fs::path& source) {
    fs::copy_file(source, file, fs::copy_options::overwrite_existing);
  };
  const std::vector<std::function<void(const fs::path&)>> harms{
      [&](const fs::path& file) {
        std::fstream stream(file, std::ios::in | std::ios::out | std::ios::binary);
        const auto at = static_cast<std::streamoff>(random() % fs::file_size(file));
        const int byte = stream.seekg(at).get();
        stream.seekp(at).put(static_cast<char>(byte ^ (1 << random() % 8)));
      },
      [&](const fs::path& file) { fs::resize_file(file, random() % fs::file_size(file)); },
      [&](const fs::path& file) { fs::resize_file(file, 0); },
      [&](const fs::path& file) { replace(file, file.extension() == ".page" ? foreign_page : foreign_prefix); },
      [&](const fs::path& file) { fs::remove(file); },
      [&](const fs::path& file) { fs::remove(file) && fs::create_directory(file); },
      [&](const fs::path& file) { fs::remove(file) && mkfifo(file.c_str(), S_IRUSR) == 0; },
  };
  for (size_t index = 0; index < 6 * harms.size(); ++index) {
    SCOPED_TRACE(index);
    const DiskCacheSpec disk = spec(concat(index));
    run_once(disk, prompt);
    std::vector<fs::path> victims = files(index % 2 == 0 ? ".page" : ".prefix");
    std::erase_if(victims, [&](const fs::path& file) { return file.parent_path() == foreign_page.parent_path(); });
    const fs::path victim = victims.at(random() % victims.size());
    harms[index % harms.size()](victim);
    EXPECT_EQ(run_once(disk, prompt), 0);
    EXPECT_EQ(run_once(disk, prompt), 299);
    fs::remove_all(victim.parent_path());
  }
}

TEST_F(DiskCacheTest, TheFolderCanBeDeletedWhileTheEngineRuns) {
  const Tokens prompt = text(3000, 0);
  {
    SimulatedEngine engine(gemma(spec()));
    engine.complete(ask(prompt, 1));
    engine.settle();
    fs::remove_all(root);
    engine.complete(ask(prompt + text(100, 1), 1));
    engine.settle();
    EXPECT_EQ(engine.disk().stats().problem, "");
  }
  EXPECT_EQ(run_once(spec(), prompt + text(101, 1)), 3100);
}

TEST_F(DiskCacheTest, ForgettingDeletesOnlyThisEnginesFiles) {
  const Tokens prompt = text(500, 0);
  run_once(spec("other weights"), prompt);
  const std::vector<fs::path> others = files();
  run_once(spec(), prompt);
  SimulatedEngine engine(gemma(spec()));
  engine.scheduler().forget_prefixes();
  engine.settle();
  EXPECT_EQ(files(), others);
  EXPECT_EQ(engine.complete(ask(prompt, 1)).cached_tokens, 0);
}

TEST_F(DiskCacheTest, TheLimitEvictsEarlierTurnsBeforeAnotherModelsConversation) {
  const Tokens other = text(4000, 0);
  run_once(spec("other weights"), other);
  const fs::path own_file = files().front().parent_path() / "notes.page";
  std::ofstream(own_file).put('!');
  const auto limited = [&, limit = 6 * used_bytes()](const std::string& identity) {
    DiskCacheSpec disk = spec(identity);
    disk.limit_bytes = limit;
    return disk;
  };
  Tokens history;
  for (int turn = 0; turn < 12; ++turn) {
    const int before = static_cast<int>(history.size());
    history = history + text(1200, 1 + turn);
    EXPECT_EQ(run_once(limited("model"), history), before);
    EXPECT_LE(used_bytes(), limited("").limit_bytes + 1);
  }
  EXPECT_EQ(run_once(limited("other weights"), other), 3999);

  // New conversations do push it out, since it is then the least recently used.
  for (int seed = 20; seed < 27; ++seed) run_once(limited("model"), text(4000, seed));
  EXPECT_TRUE(fs::exists(own_file));
  EXPECT_EQ(run_once(limited("other weights"), other), 0);
}

TEST_F(DiskCacheTest, APrefixOverTheLimitEvictsNothing) {
  DiskCacheSpec disk = spec();
  run_once(disk, text(200, 0));
  disk.limit_bytes = 2 * used_bytes();
  run_once(disk, text(5000, 1));
  EXPECT_EQ(run_once(disk, text(200, 0)), 199);
}

TEST_F(DiskCacheTest, TheRateLimitHoldsBackOnlySmallGainsAndNotAFlush) {
  DiskCacheSpec disk = spec();
  disk.bytes_per_hour = 1;
  SimulatedEngine engine(gemma(disk));
  const auto prefixes_after = [&](const Tokens& prompt) {
    engine.complete(ask(prompt, 1));
    engine.settle();
    return files(".prefix").size();
  };
  EXPECT_EQ(prefixes_after(text(8000, 0)), 0);
  EXPECT_EQ(prefixes_after(text(8500, 0)), 1);
  EXPECT_EQ(prefixes_after(text(10'000, 0)), 1);
  engine.disk().flush();
  EXPECT_EQ(run_once(disk, text(10'001, 0)), 10'000);
}

TEST_F(DiskCacheTest, LongPromptsThatNeverRecurHaveARateLimitToo) {
  run_once(spec("other weights"), text(9000, 0));
  DiskCacheSpec disk = spec();
  disk.bytes_per_hour = 1;
  disk.urgent_bytes_per_hour = used_bytes() * 5 / 4;  // a burst of two and a half prompts
  SimulatedEngine engine(gemma(disk));
  for (const uint32_t seed : {0, 1, 2, 3}) {
    engine.complete(ask(text(9000, seed), 1));
    engine.settle();
  }
  EXPECT_EQ(files(".prefix").size(), 1 + 2);
  engine.disk().flush();
  EXPECT_EQ(run_once(disk, text(9001, 3)), 9000);
}

TEST_F(DiskCacheTest, FailedWritesCostOnlyTheCache) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tiny{100, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  SimulatedEngine engine(gemma(spec()));
  setrlimit(RLIMIT_FSIZE, &tiny);
  engine.complete(ask(text(3000, 0), 20));
  engine.disk().flush();
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_EQ(engine.disk().stats().problem, "writing a file failed: File too large");
  EXPECT_EQ(files().size(), 0);
  EXPECT_EQ(engine.complete(ask(text(3001, 0), 1)).cached_tokens, 3000);
  engine.disk().flush();
  EXPECT_EQ(run_once(spec(), text(3002, 0)), 3001);
}

TEST_F(DiskCacheTest, RequestsRunWhileAWriteHangs) {
  SimulatedEngine engine(gemma(spec()));
  std::promise<void> answers;
  engine.disk().store().post([waiting = answers.get_future().share()] { waiting.wait(); });
  for (int seed = 0; seed < 8; ++seed) EXPECT_TRUE(engine.complete(ask(text(15'000, seed), 50)).finished);
  answers.set_value();
  // The first write's pages were evicted, and their blocks reused, before it could copy them.
  engine.disk().flush();
  EXPECT_EQ(run_once(spec(), text(15'001, 0)), 0);
  EXPECT_EQ(run_once(spec(), text(15'001, 7)), 15'000);
}

// An idle engine takes further steps only while the disk cache is busy.
TEST_F(DiskCacheTest, APrefixFromTheLastStepMakesItBusy) {
  SimulatedEngine engine(gemma(spec()));
  engine.settle();
  engine.complete(ask(text(300, 0), 1));
  EXPECT_TRUE(engine.disk().stats().busy);
}

TEST_F(DiskCacheTest, PrefixesReadForWaitingRequestsDoNotEvictEachOther) {
  for (const uint32_t seed : {0, 1}) run_once(spec(), text(8000, seed));
  SimulatedSetup setup = gemma(spec());
  setup.host_blocks = 0;
  setup.spare_blocks = 70;  // enough for two of the three requests
  SimulatedEngine engine(setup);
  engine.submit(ask(text(9000, 2), 1));
  engine.step();
  const std::array turns{engine.submit(ask(text(13'000, 0), 1)), engine.submit(ask(text(13'000, 1), 1))};
  // Neither turn may start beside the first prompt, so time passes in which both prefixes could be read.
  for (int step = 0; step < 2; ++step) {
    engine.step();
    while (engine.scheduler().is_loading()) engine.scheduler().poll_disk();
  }
  engine.finish_all();
  for (const RequestId turn : turns) EXPECT_EQ(engine.record(turn).cached_tokens, 8000);
}

TEST_F(DiskCacheTest, AWaitingRequestNoticesThatItsPrefixLeftTheDisk) {
  run_once(spec(), text(8000, 0));
  SimulatedEngine engine(gemma(spec()));
  const RequestId id = engine.submit(ask(text(8001, 0), 1));
  engine.step();
  ASSERT_TRUE(engine.scheduler().is_loading());
  engine.scheduler().forget_prefixes();
  engine.finish_all();
  EXPECT_EQ(engine.record(id).cached_tokens, 0);
}

TEST_F(DiskCacheTest, ACancelledLoadFreesItsPages) {
  run_once(spec(), text(15'000, 0));
  SimulatedEngine engine(gemma(spec()));
  const RequestId id = engine.submit(ask(text(15'001, 0), 1));
  engine.step();
  ASSERT_TRUE(engine.scheduler().is_loading());
  engine.cancel(id);
  EXPECT_EQ(engine.scheduler().cache_usage(), 0);
  EXPECT_EQ(engine.complete(ask(text(19'000, 1), 20)).cached_tokens, 0);
}

// Each process reads what the killed ones before it left, and exits early if it meets a wrong key. On a busy machine, a
// delay from the fork would end before any write, so half of the delays start only once the process has written.
TEST_F(DiskCacheTest, SurvivesTwoHundredKills) {
  std::mt19937 random(0);
  int64_t loaded = 0;
  const auto start = [&](int kill) {
    DiskCacheSpec disk = spec(concat(kill % 2));
    disk.limit_bytes = 4 << 20;
    auto traffic = std::make_unique<RandomTraffic>(1 + kill % 2, kill % 2 == 1, disk);
    traffic->reseed(kill / 6);
    return traffic;
  };
  for (int kill = 0; kill < 200 && !HasFailure(); ++kill) {
    std::array<int, 2> has_written{};  // a pipe, which the child closes
    ASSERT_EQ(pipe(has_written.data()), 0);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    if (child == 0) {
      alarm(60);
      const auto traffic = start(kill);
      for (int requests = 1; traffic->engine.disk().stats().written_bytes == 0; ++requests) {
        traffic->run(requests);
        if (HasFailure()) _exit(1);
      }
      close(has_written[1]);
      traffic->run(INT_MAX);
      _exit(1);
    }
    close(has_written[1]);
    if (char byte = 0; kill % 4 < 2) {
      EXPECT_EQ(read(has_written[0], &byte, 1), 0);
    }
    close(has_written[0]);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 10'000));
    ::kill(child, SIGKILL);
    int status = 0;
    waitpid(child, &status, 0);
    ASSERT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << "kill " << kill << ", status " << status;
    if (kill % 3 != 0) continue;
    const auto traffic = start(kill);
    traffic->run(3);
    loaded += traffic->engine.disk().stats().loaded_tokens;
  }
  EXPECT_GT(loaded, 0);
}

}  // namespace
}  // namespace ampflash
