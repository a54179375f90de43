#include "backend/deferred_backend.h"

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "backend/cpu_backend.h"
#include "backend/graph_cache.h"

namespace ampflash {
namespace {

using Task = std::function<void()>;
using Tasks = std::vector<Task>;

// Plays the part of a CUDA stream. Any rank's thread may use it while holding `mutex`.
struct DeferredQueue {
  explicit DeferredQueue(int threads) : cpu(make_cpu_backend(threads)) {}

  // Runs pending tasks until `count` have finished since the queue was made.
  void run_until(size_t count) {
    const std::scoped_lock lock(mutex);
    while (finished < count) {
      const Task task = std::move(pending.front());
      pending.pop_front();
      ++finished;
      task();
    }
  }

  std::mutex mutex;
  std::unique_ptr<Backend> cpu;
  std::deque<Task> pending;
  size_t finished = 0;
  std::shared_ptr<Tasks> capture;  // the graph being captured, if any; new tasks then go here, not to `pending`
  // The buffers that stand for device and pinned memory, keyed by end address for `is_pageable`. They live as long as
  // the queue, since pending tasks may use them.
  std::map<const void*, Buffer> buffers;
};

class DeferredBackend final : public Backend, private GraphStream {
 public:
  DeferredBackend(std::shared_ptr<DeferredQueue> queue, Team& team, int rank, bool use_graphs,
                  std::shared_ptr<ReleasableMemory> memory)
      : queue_(std::move(queue)),
        cpu_(queue_->cpu.get()),
        memory_(std::move(memory)),
        use_graphs_(use_graphs),
        graphs_(*this, team, rank, true) {}

  Buffer allocate(size_t bytes) override {
    return memory_ && bytes > 0 ? keep(memory_->allocate(bytes), bytes) : allocate_staging(bytes);
  }
  Buffer allocate_staging(size_t bytes) override { return keep(cpu_->allocate(bytes), bytes); }

  // As in CUDA, a pageable source is read before the call returns, but a pageable destination may be filled later.
  void copy(void* destination, const void* source, size_t bytes) override {
    if (bytes == 0) return;
    const auto* first = static_cast<const std::byte*>(source);
    const auto saved = is_pageable(source) ? std::vector(first, first + bytes) : std::vector<std::byte>();
    push([=] { std::memcpy(destination, saved.empty() ? first : saved.data(), bytes); });
  }

  void mark(Mark mark) override {
    const std::scoped_lock lock(queue_->mutex);
    if (queue_->capture) throw Error("a mark cannot be part of a graph");
    marks_[static_cast<int>(mark)] = queue_->finished + queue_->pending.size();
  }

  void wait(Mark mark) override { queue_->run_until(marks_[static_cast<int>(mark)]); }

  Fence fence() override {
    const std::scoped_lock lock(queue_->mutex);
    return [queue = queue_, count = queue_->finished + queue_->pending.size()] { queue->run_until(count); };
  }

  void replay(const GraphKey& key, const Task& body) override { use_graphs_ ? graphs_.replay(key, body) : body(); }
  void forget_graphs() override { graphs_.clear(); }

  PartialSums linear(const LinearArgs& args) override {
    push([cpu = cpu_, args] { cpu->linear(args); });
    return {};  // the CPU's matmul never leaves partial sums
  }
  void for_cells(int rows, int columns, const CellTask& task) override {
    push([=, cpu = cpu_] { cpu->for_cells(rows, columns, task); });
  }
#define AMPFLASH_DEFINE(name, Args)                \
  void name(const Args& args) override {           \
    push([cpu = cpu_, args] { cpu->name(args); }); \
  }
  AMPFLASH_OPERATIONS(AMPFLASH_DEFINE)
#undef AMPFLASH_DEFINE

 private:
  Buffer keep(Buffer buffer, size_t bytes) {
    std::byte* data = buffer.get();
    const std::scoped_lock lock(queue_->mutex);
    queue_->buffers.emplace(data + bytes, std::move(buffer));
    return {data, [](std::byte*) {}};
  }

  void push(Task task) {
    const std::scoped_lock lock(queue_->mutex);
    queue_->capture ? queue_->capture->push_back(std::move(task)) : queue_->pending.push_back(std::move(task));
  }

  bool is_pageable(const void* address) {
    const std::scoped_lock lock(queue_->mutex);
    const auto next = queue_->buffers.upper_bound(address);
    return next == queue_->buffers.end() || std::less<>()(address, next->second.get());
  }

  // These two need no lock, because GraphCache calls them while the other ranks wait at a barrier.
  void begin_capture() override { queue_->capture = std::make_shared<Tasks>(); }
  Graph end_capture() override { return std::exchange(queue_->capture, nullptr); }
  bool launch(const Graph& graph) override {
    push([tasks = std::static_pointer_cast<Tasks>(graph)] {
      for (const Task& task : *tasks) task();
    });
    return true;
  }
  void finish_queued_work() override { synchronize(); }
  void clear_error() override {}

  std::shared_ptr<DeferredQueue> queue_;
  Backend* cpu_;
  std::shared_ptr<ReleasableMemory> memory_;
  bool use_graphs_;
  std::array<size_t, kMarks> marks_{};  // for each mark, how many tasks had ever been queued when it was last set
  GraphCache graphs_;
};

}  // namespace

std::vector<std::unique_ptr<Backend>> make_deferred_backends(Team& team, int threads, bool use_graphs,
                                                             std::vector<std::shared_ptr<ReleasableMemory>> memories) {
  memories.resize(team.size());
  const auto queue = std::make_shared<DeferredQueue>(threads);
  std::vector<std::unique_ptr<Backend>> backends(team.size());
  for (int rank = 0; rank < team.size(); ++rank) {
    backends[rank] = std::make_unique<DeferredBackend>(queue, team, rank, use_graphs, memories[rank]);
  }
  return backends;
}

}  // namespace ampflash
