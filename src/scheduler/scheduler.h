// Chooses what each step runs, and allocates the KV cache. Requests start in order of arrival, except that a short
// prompt may overtake a long one.
#pragma once

#include <list>
#include <numeric>
#include <optional>
#include <vector>

#include "cache/page_cache.h"
#include "scheduler/sequence.h"

namespace ampflash {

class DiskCache;

// The work of one forward pass: either prefill chunks, or one round of speculative decoding for a batch of sequences.
// Prefill and decoding never share a pass, so that a decoded token does not depend on other requests' prompts.
struct Step {
  enum class Kind : uint8_t { kRound, kPrefill };

  struct Entry {
    Sequence* sequence;
    int rows;  // in prefill, the chunk's length; in decoding, the most tokens to verify, drafts included

    [[nodiscard]] bool ends_prompt() const { return sequence->computed + rows == sequence->length(); }
  };

  Kind kind = Kind::kRound;
  std::vector<Entry> entries;
  CacheMoves moves;
  std::vector<StateAdvance> advances;  // for each entry; empty for a model without recurrent layers

  // Fills `advances`, and records in each sequence how far its recurrent state will then have advanced. Call it once,
  // when the entries are final. `as_round` equals is_round(), except that autotuning may run a prefill step with a
  // round's kernels.
  void advance_states(const CacheLayout& layout, bool as_round);

  [[nodiscard]] bool is_round() const { return kind == Kind::kRound; }
  [[nodiscard]] int rows() const {
    return std::accumulate(entries.begin(), entries.end(), 0, [](int sum, Entry entry) { return sum + entry.rows; });
  }
};

// The most prompts in one prefill step. A higher limit would need more activation memory, and so shrink the KV cache.
inline constexpr int kMaxPackedPrompts = 32;

struct SchedulerLimits {
  int max_running = 0;
  int max_chunk = 0;
  // A prefill chunk of this many tokens always fits in the KV cache if no other sequence is running. If image tokens
  // attend in both directions, an image must fit in one chunk, so this is at least the largest image's token count.
  int min_chunk = 0;
  int lookahead = 0;  // how many KV cache positions one round of speculative decoding may write
};

class Scheduler {
 public:
  Scheduler(const CacheLayout& layout, const MemoryPlan& plan, const SchedulerLimits& limits)
      : cache_(layout, plan), limits_(limits), keeps_prefixes_(plan.prefix_caching) {}

  void add(Sequence sequence);
  // Removes a finished or cancelled request. Unknown ids are ignored.
  void remove(RequestId id);
  // Removes all running requests, which leaves their tokens in the prefix cache.
  void remove_running();

  // Adds a disk tier to the prefix cache. `disk` must have been made for `cache()`.
  void use_disk(DiskCache& disk) { disk_ = &disk; }
  // Takes in the disk cache's finished reads and writes, and starts its next write. Call it before planning each step.
  void poll_disk();
  // Whether a waiting request's prefix is being read from disk.
  [[nodiscard]] bool is_loading() const { return loading_ != nullptr; }
  // Stops reading a prefix from disk and frees its pages. The read starts over later. Returns false if there is none.
  bool cancel_load();

  // Admits waiting requests, or starts to read their prefixes from disk. Then plans the next step, or returns nothing
  // if no request can run. The caller must run the step, since the KV cache's bookkeeping already assumes that the page
  // copies in `Step::moves` are done.
  std::optional<Step> next();
  // Plans the next decoding round while `round` is still running, so that the device need not wait for the host.
  // Returns nothing if a prefill step is due, or if a sequence is short of KV cache or near its length limit. The
  // result lists every running sequence, even those that are not in `round`.
  std::optional<Step> extend(const Step& round);
  // Records that the keys and values of `rows` more of the sequence's tokens are in the KV cache.
  void advance(Sequence& sequence, int rows);

  // Empties the prefix cache, on disk too.
  void forget_prefixes();

  [[nodiscard]] int running() const { return static_cast<int>(running_.size()); }
  [[nodiscard]] int waiting() const { return static_cast<int>(waiting_.size()); }
  [[nodiscard]] int64_t preemptions() const { return preemptions_; }
  // The fraction of the KV cache's blocks that are in use. Blocks that hold only cached prefixes count as free.
  [[nodiscard]] double cache_usage() const {
    return 1 - static_cast<double>(pool().available_blocks()) / pool().total_blocks();
  }
  [[nodiscard]] const BlockPool& pool() const { return cache_.pool(); }
  [[nodiscard]] PageCache& cache() { return cache_; }

 private:
  using Queue = std::list<Sequence>;

  void slide_windows();
  [[nodiscard]] bool may_share(const Sequence& one, const Sequence& other) const;
  // The most tokens that the next prefill step may have.
  [[nodiscard]] int chunk_limit() const;
  // The most tokens that the sequence's next prefill chunk could have, before `chunk_limit` is applied.
  [[nodiscard]] int uncut_rows(const Sequence& sequence) const;
  [[nodiscard]] bool may_join_prompts(const Sequence& newcomer, int rows) const;
  [[nodiscard]] Queue::iterator choose_newcomer();
  [[nodiscard]] int length_on_disk(const Sequence& newcomer) const;
  [[nodiscard]] bool has_more_on_disk(const Sequence& newcomer) const;
  [[nodiscard]] bool should_load(const Sequence& newcomer) const;
  [[nodiscard]] bool awaits_prefix(const Sequence& newcomer, const Match& match) const;
  [[nodiscard]] bool has_room_for(const Sequence& newcomer, const Match& match) const;
  [[nodiscard]] int coming_blocks(const Sequence& sequence, const SequencePages& pages, int own_users) const;
  void admit(Queue::iterator newcomer);
  void preempt_youngest();

  std::optional<Step> plan_prefill();
  std::optional<Step> plan_chunk(Sequence& sequence);
  void pack_prompts(Step& step);
  std::optional<Step> plan_round();

  [[nodiscard]] int final_gain(const Sequence& sequence, int length) const;
  void keep_prefix(const Sequence& sequence, int first, int length, int gain, bool is_fork);

  PageCache cache_;
  SchedulerLimits limits_;
  bool keeps_prefixes_;
  Queue waiting_;
  Queue running_;  // oldest first
  DiskCache* disk_ = nullptr;
  Sequence* loading_ = nullptr;  // the waiting request whose prefix is being read from disk
  bool prefilled_last_ = false;
  bool oldest_prompts_turn_ = false;
  int64_t preemptions_ = 0;
};

}  // namespace ampflash
