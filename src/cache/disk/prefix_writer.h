#pragma once

#include <chrono>

#include "cache/disk/store.h"
#include "cache/disk/token_bucket.h"
#include "cache/disk/transfer.h"
#include "cache/page_cache.h"

namespace ampflash {

// Writes the prefixes in memory to disk, one at a time, on the DiskStore's background thread.
//
// It does not hold the KV cache pages that it copies, so that it can never delay a request. A page may thus be moved,
// overwritten or freed during the copy. That is detected afterwards; the copy is then discarded, and made again if the
// prefix still exists.
class PrefixWriter : NoCopy {
 public:
  PrefixWriter(DiskStore& store, PageCache& cache, const CacheMemory& memory);
  ~PrefixWriter();

  // Checks on the running write, or starts the next. `flushes` lifts the limits on the rate of writing.
  void poll(bool flushes);
  // Whether a write is running, or `poll(flushes)` may start one.
  [[nodiscard]] bool is_busy(bool flushes) const {
    return job_ || (Clock::now() >= paused_until_ && choose(flushes) != nullptr);
  }
  // After a failed write, no other starts for a while. This ends that pause.
  void end_pause() { paused_until_ = {}; }
  // Abandons the running write. Once this returns, the KV cache's memory is not read until the next `poll`.
  void cancel();

 private:
  using Clock = std::chrono::steady_clock;
  using Prefix = PrefixIndex::Prefix;
  struct Job;

  [[nodiscard]] Prefix* choose(bool flushes) const;
  [[nodiscard]] bool may_write(const Prefix& prefix) const;
  void consider(Prefix& prefix, bool flushes);
  void start(const Prefix& prefix);
  void check_job();
  static void write_pages(Job& job, DiskStore& store, const Buffer& buffer);

  DiskStore& store_;
  PageCache& cache_;
  const CacheMemory& memory_;
  std::shared_ptr<Buffer> buffer_;
  std::shared_ptr<Job> job_;
  TokenBucket usual_limit_;
  TokenBucket urgent_limit_;
  Clock::time_point paused_until_;  // set when a write fails
};

}  // namespace ampflash
