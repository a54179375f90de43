// Decides what runs next, and who holds which pages. First come, first served.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "cache/rank_cache.h"
#include "engine/sequence.h"

namespace ampflash {

// A chunk of one prompt, or a round for every decoding sequence. The two never mix, so a decoded row's sums are the
// same whatever else is being served.
struct Step {
  std::vector<Sequence*> sequences;
  int prefill_rows = 0;  // 0 in a round
  CacheMoves moves;

  [[nodiscard]] bool is_round() const { return prefill_rows == 0; }
};

struct SchedulerLimits {
  int max_running = 0;
  int max_chunk = 0;
  int min_chunk = 0;  // the cache can always give a lone sequence this much
  int lookahead = 0;  // positions that a round may write, from the anchor's on
};

class Scheduler {
 public:
  Scheduler(const CacheLayout& layout, const MemoryPlan& plan, const SchedulerLimits& limits)
      : pool_(layout, plan.blocks), limits_(limits) {}

  void add(Sequence sequence) { waiting_.push_back(std::move(sequence)); }
  // For finished and cancelled requests alike. Unknown ids are ignored.
  void remove(RequestId id);

  // Empty only when there are no requests. Every sequence of the step has the pages that it needs.
  std::optional<Step> next();
  // For queueing a round behind one whose tokens are not known yet. True if the next step would be a round of the same
  // sequences, with no moves; they then have the pages for both.
  bool extend(const Step& round);
  // Records that `rows` more of the sequence's tokens are cached.
  void advance(Sequence& sequence, int rows);

  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int64_t preemptions() const { return preemptions_; }
  [[nodiscard]] double cache_usage() const {
    return 1 - static_cast<double>(pool_.free_blocks()) / pool_.total_blocks();
  }
  [[nodiscard]] const BlockPool& pool() const { return pool_; }

 private:
  void admit();
  [[nodiscard]] int64_t coming_blocks(const Sequence& sequence) const;
  std::optional<Step> plan_prefill();
  std::optional<Step> plan_round();
  void preempt_youngest();

  BlockPool pool_;
  SchedulerLimits limits_;
  std::list<Sequence> waiting_;
  std::list<Sequence> running_;  // oldest first; only the youngest can be in prefill
  bool prefilled_last_ = false;
  int64_t preemptions_ = 0;
};

}  // namespace ampflash
