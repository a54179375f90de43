#pragma once

#include <chrono>

#include "cache/disk/store.h"
#include "cache/disk/transfer.h"
#include "cache/page_cache.h"

namespace ampflash {

// Reads one prefix at a time from disk into free blocks on the card, on several background threads. When all of its
// pages have passed their checksums, it enters the prefix cache like any other prefix.
class PrefixReader : NoCopy {
 public:
  enum class Outcome : uint8_t {
    kReading,
    kLoaded,
    kDamaged,  // a page was missing or corrupt, so the prefix was deleted; a shorter one may still match
    kGaveUp,   // the disk does not answer
  };

  PrefixReader(DiskStore& store, PageCache& cache, const CacheMemory& memory);
  ~PrefixReader();

  // Starts to read the best prefix on disk for `text`. The caller must have checked that there is one, and that the
  // pool has enough available blocks for it.
  void start(const Text& text);
  // Call `poll` and `pages` only during a read. Any outcome other than kReading ends the read, and so does `cancel`.
  Outcome poll();
  [[nodiscard]] const SequencePages& pages() const { return pages_; }
  // Stops the read, if there is one, and releases its pages.
  void cancel();

 private:
  using Clock = std::chrono::steady_clock;
  struct Job;

  void read_page(Job& job, size_t index, const Buffer& buffer);

  DiskStore& store_;
  PageCache& cache_;
  const CacheMemory& memory_;
  DiskMatch match_;
  int new_tokens_ = 0;  // by how much the prefix exceeds the best one in memory
  SequencePages pages_;
  std::shared_ptr<Job> job_;
  int64_t counted_bytes_ = 0;
  Clock::time_point last_progress_;
  std::vector<Buffer> buffers_;  // one for each thread
  TaskQueue threads_;
};

}  // namespace ampflash
