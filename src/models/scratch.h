#pragma once

#include <algorithm>
#include <vector>

#include "backend/arena.h"

namespace ampflash {

// Device memory for intermediate results. Each part of a model (attention, an MLP, sampling) takes its buffers from its
// own Lease. The parts never run at once, so they share memory: the n-th buffers of all leases start at one address.
class Scratch {
 public:
  // A set of buffers that are in use at the same time. Take the largest first, so that it shares its memory with the
  // largest buffers of other leases.
  class Lease {
   public:
    explicit Lease(Scratch& scratch) : scratch_(scratch) {}

    template <typename T>
    T* take(size_t count) {
      return scratch_.take_in<T>(++region_, count);
    }

   private:
    Scratch& scratch_;
    size_t region_ = 0;
  };

  // If `region_bytes` is empty, this Scratch is a dry run: lease() and take_for_pass() give null buffers, and only the
  // sizes requested are recorded. Pass the dry run's region_bytes() to a second Scratch to get real buffers.
  Scratch(Arena& arena, int max_rows, const std::vector<size_t>& region_bytes) : arena_(arena), max_rows_(max_rows) {
    for (const size_t bytes : region_bytes) regions_.push_back(arena.take<std::byte>(bytes));
  }

  // Starts a set of temporary buffers, which keep their contents only until another part of the model runs.
  Lease lease() { return Lease(*this); }
  // Leases a single buffer, which `take_buffers(Arena&)` divides into smaller ones. That saves memory, since a lease's
  // first buffer shares its memory with the large logits buffer. `take_buffers` runs twice, first only to count bytes.
  template <typename TakeBuffers>
  void lease_as_one(const TakeBuffers& take_buffers) {
    Arena counter;
    take_buffers(counter);
    Arena arena(Buffer(lease().take<std::byte>(counter.used()), [](std::byte*) {}));
    take_buffers(arena);
  }
  // Returns a buffer that keeps its contents through a model's whole forward pass. Every call returns the same memory,
  // so a model can use it for only one purpose at a time.
  template <typename T>
  T* take_for_pass(size_t count) {
    return take_in<T>(0, count);
  }
  // Returns a buffer that shares its memory with no other.
  template <typename T>
  T* take(size_t count) {
    return arena_.take<T>(count);
  }

  // The largest number of rows (tokens) that a forward pass can have.
  [[nodiscard]] size_t max_rows() const { return max_rows_; }
  // How many rows a matmul's output buffer needs in order to also hold split-K partial sums during decoding.
  [[nodiscard]] size_t split_k_rows() const {
    return std::max(max_rows_, size_t{PartialSums::kMost} * PartialSums::kMostRows);
  }
  [[nodiscard]] const std::vector<size_t>& region_bytes() const { return region_bytes_; }

 private:
  template <typename T>
  T* take_in(size_t region, size_t count) {
    region_bytes_.resize(std::max(region_bytes_.size(), region + 1));
    region_bytes_[region] = std::max(region_bytes_[region], count * sizeof(T));
    return regions_.empty() ? nullptr : reinterpret_cast<T*>(regions_.at(region));
  }

  Arena& arena_;
  size_t max_rows_;
  std::vector<std::byte*> regions_;
  std::vector<size_t> region_bytes_;
};

}  // namespace ampflash
