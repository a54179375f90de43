// Decides what runs next, and who holds which pages. First come, first served, but a short prompt may pass a long one.
#pragma once

#include <list>
#include <optional>
#include <vector>

#include "cache/page_cache.h"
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
  int min_chunk = 0;  // the cache can always give a lone sequence this much; no image is longer
  int lookahead = 0;  // positions that a round may write, from the anchor's on
};

class Scheduler {
 public:
  Scheduler(const CacheLayout& layout, const MemoryPlan& plan, const SchedulerLimits& limits)
      : cache_(layout, plan), limits_(limits), keeps_prefixes_(plan.prefix_caching) {}

  void add(Sequence sequence);
  // For finished and cancelled requests alike. Unknown ids are ignored.
  void remove(RequestId id);

  // Empty only when there are no requests. Every sequence of the step has the pages that it needs, once the step's
  // moves are made; so every step must be run.
  std::optional<Step> next();
  // For queueing a round behind one whose tokens are not known yet: the next step, if that would be a round of the same
  // sequences. They then have the pages for both.
  std::optional<Step> extend(const Step& round);
  // Records that `rows` more of the sequence's tokens are cached.
  void advance(Sequence& sequence, int rows);

  // Later requests reuse nothing of the requests that have ended.
  void forget_prefixes() { cache_.prefixes().clear(); }

  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int64_t preemptions() const { return preemptions_; }
  // Blocks that are only cached count as free.
  [[nodiscard]] double cache_usage() const {
    return 1 - static_cast<double>(pool().available_blocks()) / pool().total_blocks();
  }
  [[nodiscard]] const BlockPool& pool() const { return cache_.pool(); }

 private:
  using Queue = std::list<Sequence>;

  [[nodiscard]] Queue::iterator choose_newcomer();
  [[nodiscard]] bool has_room_for(const Sequence& newcomer, const Match& match) const;
  [[nodiscard]] int coming_blocks(const Sequence& sequence, const SequencePages& pages, int own_users) const;
  void admit(Queue::iterator newcomer);
  void preempt_youngest();

  std::optional<Step> plan_prefill();
  std::optional<Step> plan_chunk(Sequence& sequence);
  std::optional<Step> plan_round();

  void keep_prefix(const Sequence& sequence, int first, int length, int gain, bool is_fork);

  PageCache cache_;
  SchedulerLimits limits_;
  bool keeps_prefixes_;
  Queue waiting_;
  Queue running_;  // oldest first
  bool prefilled_last_ = false;
  bool oldest_prompts_turn_ = false;
  int64_t preemptions_ = 0;
};

}  // namespace ampflash
