#pragma once

#include <vector>

#include "backend/releasable_memory.h"

namespace ampflash {

// A copy of some ranges of device memory, in pageable host memory. Pinning it would be slow, and would keep the system
// from swapping it out. The back end's queued work must be done before either direction is copied.
class HostCopy {
 public:
  HostCopy() = default;
  HostCopy(Backend& backend, const std::vector<ByteRange>& ranges, int threads);

  // Copies the contents back to where they came from.
  void restore(Backend& backend, int threads) const { transfer(backend, threads, Direction::kToDevice); }

  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  enum class Direction : uint8_t { kToHost, kToDevice };
  struct Chunk {
    ByteRange device;
    size_t offset = 0;  // in `host_`
  };

  void transfer(Backend& backend, int threads, Direction direction) const;

  std::vector<Chunk> chunks_;
  size_t bytes_ = 0;
  Buffer host_;
};

}  // namespace ampflash
