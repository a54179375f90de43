#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <mutex>

#include "core/errors.h"
#include "kernels/operations.h"

namespace ampflash {

// When one rank fails, this is thrown on all the others, so that they stop waiting for it.
struct TeamAbandoned : Error {
  TeamAbandoned() : Error("another rank has failed") {}
};

// A barrier for the host threads of a tensor-parallel group. After `abandon`, every wait throws TeamAbandoned.
class Team {
 public:
  explicit Team(int size) : size_(size) {}

  [[nodiscard]] int size() const { return size_; }

  // The barrier: returns when every rank has arrived.
  void meet();

  // Rank 0 runs `action` while the other ranks wait.
  template <typename Action>
  void once(int rank, const Action& action) {
    meet();
    if (rank == 0) action();
    meet();
  }

  // Reductions on the host: each rank passes its own value, and all get the same result.
  double largest(int rank, double own);
  bool all_agree(int rank, bool own) { return largest(rank, own ? 0 : 1) == 0; }

  void abandon();
  void throw_if_abandoned() const {
    if (abandoned_) throw TeamAbandoned();
  }

  // Lets the ranks share a pointer: each writes its own entry, calls `meet`, and then reads the other entries.
  std::array<void*, kMaxRanks> posted{};

 private:
  int size_;
  std::array<double, kMaxRanks> values_{};
  int arrived_ = 0;
  uint64_t meetings_ = 0;
  std::atomic<bool> abandoned_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace ampflash
