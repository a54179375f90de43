#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/collective.h"
#include "backend/devices.h"
#include "core/thread_pool.h"

namespace ampflash {

class ReleasableMemory;

struct Placement {
  std::vector<int> devices;  // for each rank, a CUDA ordinal or kCpuDevice
  std::string nccl_library;
  bool force_nccl = false;
  bool try_host_all_reduce = true;
  bool use_graphs = true;
  bool sleep_mode = false;  // whether the ranks' device memory can be released
  int threads = 0;          // CPU threads for all ranks together; 0 means one for each core

  [[nodiscard]] bool uses_nccl() const { return force_nccl || devices.front() != devices.back(); }
};

// A rank's share of a tensor-parallel model: part `index` of `count` equal parts.
struct Shard {
  int index = 0;
  int count = 1;
};

// One member of a tensor-parallel group, with all that a model needs to queue work on it.
struct Rank {
  Shard shard;
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Collective> collective;
  std::shared_ptr<ReleasableMemory> memory;  // in sleep mode, the source of all of `backend`'s device memory
};

// A tensor-parallel group: a back end, a collective and a thread for each rank.
class Ranks : NoCopy {
 public:
  // `invariant_size` is the largest `size` that Collective::all_reduce will get with `row_invariant` set.
  Ranks(const Placement& placement, int64_t invariant_size);
  ~Ranks();

  [[nodiscard]] int size() const { return team_.size(); }
  [[nodiscard]] int threads_per_rank() const { return threads_per_rank_; }
  [[nodiscard]] bool sums_through_host() const { return sums_through_host_; }

  // Runs the task for all ranks in parallel, each on its own thread. If one throws, the others stop at their next wait,
  // the error is rethrown, and the group is of no further use.
  void on_each(const std::function<void(Rank&)>& task);

  // Aborts the collectives, even stuck ones. Call it before freeing a card's memory, or cudaFree would wait for them.
  void disconnect();

 private:
  void place_on_cards(const Placement& placement, int64_t invariant_size);
  void add_copy_all_reduce(int64_t capacity);

  Team team_;
  int threads_per_rank_;
  bool sums_through_host_ = false;
  std::vector<Rank> ranks_;
  ThreadPool threads_;
};

}  // namespace ampflash
