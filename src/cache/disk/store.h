#pragma once

#include <list>
#include <mutex>

#include "cache/disk/entry.h"
#include "cache/disk/folder.h"
#include "core/task_queue.h"

namespace ampflash {

struct DiskMatch {
  EntryRef entry;  // null if there is no match
  int length = 0;  // how many of the prompt's leading tokens can be reused from `entry`
  // The most leading tokens that the prompt shares with any prefix on disk. This can exceed `length`, since a prefix
  // may lack the sliding-window pages or the recurrent state needed to continue from where the two diverge.
  int known = 0;
};

// An in-memory index of the prefixes on disk. Calls update the index immediately, and a background thread writes or
// deletes the files later. Only the engine's thread may call the members, except where noted.
class DiskStore : NoCopy {
 public:
  // Reads the `.prefix` files, and skips any that are damaged or were written for another DiskCacheSpec::identity.
  DiskStore(DiskCacheSpec spec, const CacheLayout& layout);

  [[nodiscard]] const DiskCacheSpec& spec() const { return spec_; }
  [[nodiscard]] const CacheFolder& folder() const { return folder_; }

  // Rises whenever a prefix is added or removed. Never 0.
  [[nodiscard]] uint64_t version() const { return version_; }
  [[nodiscard]] DiskMatch find(const Text& text) const;
  // Whether writing the prefix (`text`, `pages`) is needless: a prefix on disk starts with `text`, and can be resumed
  // from every position that `pages` can.
  [[nodiscard]] bool covers(const Text& text, const SequencePages& pages) const;
  // Updates the eviction order when a request with the prompt `text` starts. Worth keeping are the prompt's first
  // find(text).length tokens, and its first n tokens for each length n in `points`. Prefixes on disk that supply those
  // will be evicted last. Other prefixes from earlier turns of the same conversation will be evicted first.
  // `length` is that of the match which `find` returns for `text`.
  void note_use(const Text& text, int length, const ResumePoints& points);

  // The entry's pages must be on disk already.
  void add(EntryRef entry);
  // Deletes a damaged or missing page, and the prefixes that need it.
  void remove_page(uint64_t id);
  void clear();
  // Removes from the index the prefixes that `make_room` has deleted.
  void forget_evicted();

  // Runs `task` on the background thread, after all earlier tasks. What it throws becomes DiskStats::problem.
  void post(std::function<void()> task);
  // For a posted task: calls CacheFolder::make_room, and records what it deleted.
  void make_room(int64_t new_bytes, int64_t kept_bytes);

  // Any thread may call these two.
  template <typename Change>
  void update_stats(const Change& change) {
    const std::scoped_lock lock(mutex_);
    change(stats_);
  }
  void report(std::string problem);
  [[nodiscard]] DiskStats stats() const;

 private:
  using Entries = std::list<EntryRef>;

  [[nodiscard]] std::vector<EntryRef> all() const;
  void read_entries();
  void remove_if(const std::function<bool(const EntryRef&)>& predicate);
  void touch(const DiskEntry& entry) const;
  void backdate(Entries entries);

  DiskCacheSpec spec_;
  const CacheLayout& layout_;
  CacheFolder folder_;
  Entries current_;     // least recently used first
  Entries superseded_;  // earlier turns of conversations that have moved on; evicted before any in `current_`
  uint64_t version_ = 1;

  mutable std::mutex mutex_;  // guards the next two members
  DiskStats stats_;
  std::vector<uint64_t> evicted_;
  TaskQueue writer_{1};
};

}  // namespace ampflash
