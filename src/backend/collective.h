#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/team.h"

namespace ampflash {

// One rank's interface to the collective operations. They are queued like any other work, and can be captured in a CUDA
// graph.
class Collective : NoCopy {
 public:
  virtual ~Collective() = default;

  // Sums `size` elements over the ranks, in place. Every rank gets the same bits. With `row_invariant`, an element's
  // sum depends neither on its index nor on `size`, so that a token's result does not depend on the batch.
  virtual void all_reduce(Bf16* data, int64_t size, bool row_invariant) = 0;

  // An asynchronous all-reduce, which may overlap with the work queued between its `start` and `finish` calls. Not for
  // use in a CUDA graph. Two can be in flight at once, told apart by `lane` (0 or 1).
  virtual void start_all_reduce(Bf16* data, int64_t size, int /*lane*/) { all_reduce(data, size, false); }
  virtual void finish_all_reduce(int /*lane*/) {}
  // Whether prefill should split its tokens into two micro-batches, and compute one while the other is all-reduced.
  [[nodiscard]] virtual bool overlaps() const = 0;

  // Throws if a collective operation has failed on the device. Call it after Backend::wait.
  virtual void check() const {}

  // `parts` is [rank][part_bytes]. Each rank fills its own part beforehand, and receives all the others.
  virtual void all_gather(void* parts, size_t part_bytes) = 0;
};

// Collectives for a single rank, or for ranks that all run on the CPU or all on one CUDA stream.
std::unique_ptr<Collective> make_local_collective(Backend& backend, Team& team, int rank);

}  // namespace ampflash
