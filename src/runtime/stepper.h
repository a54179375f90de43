#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/planned_spec.h"

namespace ampflash {

struct Stats {
  bool busy = false;
  int running = 0;
  int waiting = 0;
  double cache_usage = 0;
  int64_t preemptions = 0;
  int64_t prefill_tokens = 0;
  double prefill_seconds = 0;
  int64_t rounds = 0;
  int64_t rounds_ahead = 0;
  int64_t refused_tokens = 0;
  double round_seconds = 0;
  double distinct_experts = 0;  // the sum, over all rounds, of the mean number of distinct experts that a layer read
  DiskStats disk;
};

// The engine's synchronous core. It loads the models. Each call to `step` runs one prefill step or decoding round, and
// returns the requests' new tokens and errors as events.
class Stepper : NoCopy {
 public:
  explicit Stepper(EngineSpec spec);
  ~Stepper();

  [[nodiscard]] const PlannedSpec& planned() const { return planned_; }
  [[nodiscard]] const EngineSpec& spec() const { return planned_.spec; }
  [[nodiscard]] const MemoryPlan& plan() const { return planned_.memory; }
  [[nodiscard]] bool sums_through_host() const { return ranks_.sums_through_host(); }
  [[nodiscard]] Stats stats() const;
  [[nodiscard]] bool idle() const { return scheduler_.running() + scheduler_.waiting() == 0 && !queued_; }

  // The request must have passed check_request.
  void add(Request request) { add(Sequence(std::move(request), spec().target.vocab_size, plan().max_model_len)); }
  void add(Sequence sequence) { scheduler_.add(std::move(sequence)); }
  void cancel(RequestId id);
  // Empties the prefix cache, and prompt lookup's index of earlier requests.
  void forget_prefixes();
  std::vector<Event> step();
  // How long the caller may wait for a new request before `step` has work to do again.
  [[nodiscard]] std::chrono::milliseconds time_to_next_step() const;

  // Opens the disk cache, if the spec names one. `tuning` describes autotuning's choices. They change the computed keys
  // and values, so only files that were written with the same `tuning` are reused.
  void open_disk_cache(const std::string& tuning);
  // Writes the cached prefixes that are not on disk yet, for up to 10 seconds. The disk cache then leaves the KV
  // cache's memory alone until the next `step`.
  void flush_disk_cache();
  // Ends the running requests, which leaves their tokens in the prefix cache, and then calls flush_disk_cache(). No
  // step may follow.
  void shut_down();

  // Autotuning and sleep use the members below, between steps.
  template <typename Task>
  void on_each_runner(const Task& task) {
    ranks_.on_each([&](Rank& rank) { task(*runners_[rank.shard.index]); });
  }
  [[nodiscard]] ModelRunner& first_runner() const { return *runners_[0]; }
  [[nodiscard]] std::span<const std::unique_ptr<ModelRunner>> runners() const { return runners_; }
  [[nodiscard]] int threads_per_rank() const { return ranks_.threads_per_rank(); }
  [[nodiscard]] PageCache& cache() { return scheduler_.cache(); }
  // Queues the page copies in `moves` on every rank.
  void apply(const CacheMoves& moves);
  void set_round_costs(const RoundCosts& costs) { planner_.set_costs(costs); }
  void reset_stats() { totals_ = {}; }

 private:
  void prepare(const CacheMoves& moves);
  std::vector<Event> prefill(const Step& step);
  Round queue_round(Step step, bool behind);
  std::vector<Event> read_round(const Round& round);
  void count_experts(const Round& round);
  void discard_queued_rows(RequestId id);
  void remove_ended(const std::vector<Event>& events);

  // Declared before `ranks_`, so that memory is planned before NCCL is set up. A card with too little free memory then
  // causes an error from the planner, instead of a hang in NCCL.
  PlannedSpec planned_;
  Ranks ranks_;
  Scheduler scheduler_;
  std::vector<std::unique_ptr<ModelRunner>> runners_;
  std::unique_ptr<DiskCache> disk_;  // its threads use the runners' memory, so it must be destroyed first
  RoundPlanner planner_;
  int counted_layers_ = 0;       // the number of target layers that count how many distinct experts a round reads
  std::optional<Round> queued_;  // a decoding round that is queued on the device, but whose results are unread
  std::chrono::steady_clock::time_point clock_;
  Stats totals_;
};

}  // namespace ampflash
