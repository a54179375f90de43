#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/team.h"

namespace ampflash {

// One rank's end of the exchanges between ranks. They are queued like any other work, and can be part of a graph.
class Collective {
 public:
  Collective() = default;
  virtual ~Collective() = default;
  Collective(const Collective&) = delete;
  Collective& operator=(const Collective&) = delete;

  // Every rank gets the same sums. With `row_invariant`, an element's sum does not depend on its place or on `size`.
  virtual void all_reduce(Bf16* data, int64_t size, bool row_invariant) = 0;

  // An all-reduce that may go on beside the work queued between these two calls, outside a graph. One may be under way
  // in each of two lanes.
  virtual void start_all_reduce(Bf16* data, int64_t size, int /*lane*/) { all_reduce(data, size, false); }
  virtual void finish_all_reduce(int /*lane*/) {}
  // Whether prefill should cut its rows in two for that.
  [[nodiscard]] virtual bool overlaps() const = 0;

  // After waiting for the back end. Throws if an exchange has failed on the device.
  virtual void check() const {}

  // `parts` is [rank][part_bytes]. A rank brings its own part and gets the others.
  virtual void all_gather(void* parts, size_t part_bytes) = 0;
};

// For ranks that share one memory and one order of work: the CPU, or one stream of one card. Also for a lone rank.
std::unique_ptr<Collective> make_local_collective(Backend& backend, Team& team, int rank);

}  // namespace ampflash
