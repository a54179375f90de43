// The interface through which models compute. Work is queued and runs in order; the host sees its results after `wait`.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>

#include "core/errors.h"
#include "core/no_copy.h"
#include "kernels/operation_list.h"

namespace ampflash {

using Buffer = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Calling a Fence waits for all work queued before the Backend::fence() call that made it. Any thread may call it.
using Fence = std::function<void()>;

// The largest shapes that operations will be called with, from which a back end sizes its workspace.
struct Workload {
  int sampled_rows = 0;
  int vocab_size = 0;
  int max_rows = 0;    // the most tokens in any matmul
  int max_inputs = 0;  // the most input features of any matmul
};

// The key of a captured CUDA graph. Calls of Backend::replay with equal keys must launch the same kernels with the same
// arguments. So anything that changes the launches of a decoding round needs a field here.
struct GraphKey {
  int part = 0;  // one round of speculative decoding is captured as several graphs; this numbers them
  int sequences = 0;
  int rows = 0;                 // tokens in the whole batch
  int max_rows = 0;             // the most of those tokens that belong to one sequence
  bool branches = false;        // the drafts form trees rather than chains
  bool gathers_logits = false;  // the ranks exchange all their logits, and not only the top candidates
  int max_length = 0;           // an upper bound on any sequence's length, cached tokens included; 0 if none is given

  auto operator<=>(const GraphKey&) const = default;
};

// Named points in the queue of work that the host can wait for, like CUDA events. The host may queue a decoding round
// before the previous one has finished, so even and odd rounds use different marks.
enum class Mark : uint8_t { kNow, kDrafts, kEvenRound, kOddRound };
inline constexpr int kMarks = 4;

class Backend : NoCopy {
 public:
  virtual ~Backend() = default;

  // Makes the back end's card the calling thread's current CUDA device. Each thread calls this before any other member.
  virtual void bind_thread() {}

  virtual Buffer allocate(size_t bytes) = 0;
  // Staging memory is pinned host memory, which `copy` reads and writes asynchronously.
  virtual Buffer allocate_staging(size_t bytes) = 0;
  // Staging memory if possible, or slower pageable memory once no more can be pinned, as happens under WSL2.
  Buffer allocate_host(size_t bytes) {
    try {
      return allocate_staging(bytes);
    } catch (const Error&) {
      return {new std::byte[bytes], [](std::byte* pointer) { delete[] pointer; }};
    }
  }
  virtual void allocate_workspace(const Workload& /*workload*/) {}

  // Queues a copy between any two of device, staging and pageable host memory. A pageable source may be reused as soon
  // as this returns. A staging source must stay unchanged, and any host destination unread, until a `wait` shows that
  // the copy is done.
  virtual void copy(void* destination, const void* source, size_t bytes) = 0;

  // `wait` returns once all work queued before the latest call of `mark` with the same name is done.
  virtual void mark(Mark /*mark*/) {}
  virtual void wait(Mark /*mark*/) {}
  void synchronize() {
    mark(Mark::kNow);
    wait(Mark::kNow);
  }

  virtual Fence fence() {
    return [] {};
  }
  // A copy that bypasses the queue and does not delay it, and is done on return. Any thread may call this at any time.
  // To order the copy after queued work, wait for a fence first.
  virtual void copy_now(void* destination, const void* source, size_t bytes) const {
    std::memcpy(destination, source, bytes);
  }

  // Queues the work that `body` queues. A back end with CUDA graphs records that work, and on later calls with the same
  // key replays it without calling `body`.
  virtual void replay(const GraphKey& /*key*/, const std::function<void()>& body) { body(); }
  virtual void forget_graphs() {}

  // Queues a matmul. With split-K it may write several partial sums, for the next operation to add up. Returns the
  // layout of those sums.
  virtual PartialSums linear(const LinearArgs& args) = 0;
  virtual void for_cells(int rows, int columns, const CellTask& task) = 0;
#define AMPFLASH_DECLARE(name, Args) virtual void name(const Args& args) = 0;
  AMPFLASH_OPERATIONS(AMPFLASH_DECLARE)
#undef AMPFLASH_DECLARE
};

}  // namespace ampflash
