// Runs the real scheduler and KV cache with a fake model. The fake model's key for a position is a hash of the layer,
// the cache salt and all tokens so far. A test can thus check that every token attends to the right keys, however the
// pages have been shared, copied or swapped out.
#pragma once

#include <deque>
#include <map>
#include <random>

#include "cache/page_tables.h"
#include "cache/rank_cache.h"
#include "scheduler/scheduler.h"

namespace ampflash {

// A layer whose keys and values hold one hash for each head.
inline CachedLayer hashing_layer(int heads, int window) { return {heads, sizeof(uint64_t) / sizeof(Bf16), window}; }

struct SimulatedSetup {
  std::vector<CachedLayer> layers;
  SchedulerLimits limits;
  int max_length = 0;
  int spare_blocks = 0;  // KV cache blocks beyond the minimum that one sequence of max_length needs
  int host_blocks = 0;
  bool prefix_caching = true;
  bool refuses = false;  // imitate a grammar that rejects tokens, so that some rounds generate none
  uint32_t seed = 0;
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
  // Runs one step. The sequence pointers in the result dangle if those sequences have finished.
  Step step();
  void finish_all();
  const Record& complete(Request request);
  void drop_recorded_tokens();

  [[nodiscard]] const Record& record(RequestId id) const { return records_.at(id); }
  [[nodiscard]] int open() const { return static_cast<int>(hashes_.size()); }
  [[nodiscard]] Scheduler& scheduler() { return scheduler_; }

  // Blocks copied from the card to the host, back, and within the card.
  int spills = 0;
  int loads = 0;
  int copies = 0;
  int scratch_chunks = 0;
  int extended_rounds = 0;
  int packed_steps = 0;

 private:
  void count(const Step& step);
  void run_round(const Step& step);
  void run_prefill(const Step& step);
  void forward(const Sequence& sequence, int good_rows, int rows);
  void commit(Sequence& sequence, int rows);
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
  std::deque<Record> records_;
  std::map<RequestId, std::vector<uint64_t>> hashes_;  // for each unfinished request, the hash at each position
};

}  // namespace ampflash
