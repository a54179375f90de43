// The prefix cache's third tier, below the card and host memory. docs/contributing/disk-cache.md gives its design.
#pragma once

#include "cache/disk/prefix_reader.h"
#include "cache/disk/prefix_writer.h"

namespace ampflash {

class DiskCache : NoCopy {
 public:
  DiskCache(const DiskCacheSpec& spec, PageCache& cache, CacheMemory memory);

  [[nodiscard]] DiskStore& store() { return store_; }
  [[nodiscard]] PrefixReader& reader() { return reader_; }
  [[nodiscard]] DiskStats stats() const;

  // Checks on the running write of a prefix, or starts the next, and never waits for the disk. Call it between steps,
  // and now and then while no request runs.
  void poll_writes();
  // Writes every prefix that is not on disk yet, and waits for that, but for no more than 10 seconds.
  void flush();
  // Deletes this engine's prefixes from the disk.
  void clear();

 private:
  CacheMemory memory_;
  DiskStore store_;
  PrefixWriter writer_;
  PrefixReader reader_;
};

}  // namespace ampflash
