// Runs the real scheduler and KV cache with a fake model. The fake model's key for a position is a hash of the layer,
// the cache salt and all tokens so far. A test can thus check that every token attends to the right keys, however the
// pages have been shared, copied or swapped out. A recurrent layer's state and log hold such hashes too. As in the
// Stepper, a round may run before the previous one's tokens are read.
#pragma once

#include <deque>
#include <map>
#include <random>

#include "cache/disk/disk_cache.h"
#include "cache/page_tables.h"
#include "scheduler/scheduler.h"

namespace ampflash {

// A layer whose keys and values hold one hash for each head.
inline CachedLayer hashing_layer(int heads, int window) { return {heads, sizeof(uint64_t) / sizeof(Bf16), window}; }

// A recurrent layer whose log holds one hash for each token, and whose S is as large as `tokens` of those.
inline CachedLayer hashing_state(int tokens) {
  return {.matrix_bytes = int64_t{sizeof(uint64_t)} * tokens, .log_entry_bytes = sizeof(uint64_t)};
}

struct SimulatedSetup {
  std::vector<CachedLayer> layers;
  SchedulerLimits limits;
  int max_length = 0;
  int spare_blocks = 0;  // KV cache blocks beyond the minimum that one sequence of max_length needs
  int host_blocks = 0;
  bool prefix_caching = true;
  bool refuses = false;   // imitate a grammar that rejects tokens, so that some rounds generate none
  bool sits_out = false;  // imitate a row budget that leaves sequences out of a round
  uint32_t seed = 0;
  std::optional<DiskCacheSpec> disk;  // the fake model's keys depend on its `identity`, as on weights
};

class SimulatedEngine {
 public:
  struct Record {
    std::vector<TokenId> tokens;
    int cached_tokens = 0;
    int prefilled_rows = 0;
    std::vector<TokenId> scored;  // the prompt tokens that got logprobs
    bool finished = false;
  };

  explicit SimulatedEngine(SimulatedSetup setup);

  // Gives the request an id, and returns it.
  RequestId submit(Request request);
  void cancel(RequestId id);
  // Runs one step. The sequence pointers in the result dangle or are null if those sequences have finished.
  Step step();
  void finish_all();
  const Record& complete(Request request);
  void drop_recorded_tokens();

  [[nodiscard]] const Record& record(RequestId id) const { return records_.at(id); }
  [[nodiscard]] int open() const { return static_cast<int>(hashes_.size()); }
  [[nodiscard]] Scheduler& scheduler() { return scheduler_; }
  [[nodiscard]] DiskCache& disk() { return *disk_; }
  // Takes steps until the disk cache has nothing more to write.
  void settle();

  // Blocks copied from the card to the host, back, and within the card.
  int spills = 0;
  int loads = 0;
  int copies = 0;
  int scratch_chunks = 0;
  int extended_rounds = 0;
  int packed_steps = 0;
  int discarded_rounds = 0;  // how often a sequence ended or had a token refused while its next round was queued

 private:
  // One sequence's share of a step, as the device sees it.
  struct Rows {
    int first = 0;
    int count = 0;
    int accepted = 0;  // how many of them the device goes on from
    int good_end = 0;  // positions from here on hold rejected drafts or refused tokens
  };
  struct Round {
    Step step;
    std::vector<Rows> rows;
  };

  void start(Step& step);
  Round queue_round(Step step, const Round* running);
  void read_round(const Round& round);
  void discard_queued_rows(RequestId id);
  void run_prefill(const Step& step);
  void forward(const Step& step, size_t entry, Rows rows);
  void generate(Sequence& sequence);
  void remove_if_finished(const Sequence& sequence);
  void check_accounts(const Step& step) const;

  SimulatedSetup setup_;
  std::mt19937 random_;
  CacheLayout layout_;
  MemoryPlan plan_;
  std::unique_ptr<Backend> backend_;
  RankCache memory_;
  Arena table_memory_;
  PageTables tables_;
  Scheduler scheduler_;
  std::unique_ptr<DiskCache> disk_;
  std::optional<Round> queued_;
  int64_t steps_ = 0;
  std::deque<Record> records_;
  std::map<RequestId, std::vector<uint64_t>> hashes_;  // for each unfinished request, the hash at each position
};

}  // namespace ampflash
