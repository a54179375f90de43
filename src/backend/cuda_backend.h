#pragma once

#include <memory>
#include <span>

#include "backend/backend.h"
#include "backend/cards.h"
#include "backend/graph_cache.h"
#include "backend/releasable_memory.h"
#include "backend/team.h"
#include "kernels/cuda/linear/matmul_queue.h"

namespace ampflash {

using Stream = std::shared_ptr<CUstream_st>;
using CudaEvent = std::shared_ptr<CUevent_st>;

// Also makes the card this thread's current CUDA device. An urgent stream has high priority: its thread blocks are
// scheduled first.
Stream make_stream(int card, bool urgent = false);
CudaEvent make_event(unsigned flags = 0);

size_t cuda_workspace_bytes(const Workload& workload, int multiprocessors);

struct CudaRank {
  int card = 0;
  Stream stream;
  Team* team = nullptr;
  int rank = 0;
  // Set when all ranks share one CUDA stream on one card. Each CUDA graph then holds the work of all ranks.
  bool shares_stream = false;
  bool use_graphs = true;
  int multiprocessors = 0;                   // the SM count to plan launches for; 0 means the card's own
  std::shared_ptr<ReleasableMemory> memory;  // set only in sleep mode
};

class CudaBackend final : public Backend, private GraphStream {
 public:
  explicit CudaBackend(CudaRank place);

  void bind_thread() override;
  Buffer allocate(size_t bytes) override;
  Buffer allocate_staging(size_t bytes) override;
  void allocate_workspace(const Workload& workload) override;
  void copy(void* destination, const void* source, size_t bytes) override;
  void mark(Mark mark) override;
  void wait(Mark mark) override;
  Fence fence() override;
  void copy_now(void* destination, const void* source, size_t bytes) const override;
  void replay(const GraphKey& key, const std::function<void()>& body) override;
  void forget_graphs() override;

  PartialSums linear(const LinearArgs& args) override;
  void for_cells(int rows, int columns, const CellTask& task) override;
#define AMPFLASH_DECLARE(name, Args) void name(const Args& args) override;
  AMPFLASH_OPERATIONS(AMPFLASH_DECLARE)
#undef AMPFLASH_DECLARE

  [[nodiscard]] const CudaRank& place() const { return place_; }
  // Matmul launches may be delayed so that several can be fused. This call launches the delayed ones before it returns
  // the stream. So do not save the result: work queued on a saved handle could run ahead of a delayed matmul.
  [[nodiscard]] cudaStream_t stream() const { return flushed_queue().stream; }

 private:
  void finish_queued_work() override { synchronize(); }
  void begin_capture() override;
  Graph end_capture() override;
  bool launch(const Graph& graph) override;
  void clear_error() override;
  [[nodiscard]] const cuda::Queue& flushed_queue() const;
  template <typename Args>
  void submit(const Args& args, void (*launch)(const Args&, const cuda::Queue&)) {
    if constexpr (std::is_same_v<Args, AddNormArgs>) {
      matmuls_.add_norm(args);
    } else if constexpr (std::is_same_v<Args, ExpertNormArgs>) {
      matmuls_.expert_norm(args);
    } else if constexpr (std::is_same_v<Args, ExpertsArgs>) {
      matmuls_.experts(args);
    } else if constexpr (std::is_same_v<Args, RopeArgs>) {
      matmuls_.rope(args);
    } else {
      launch(args, flushed_queue());
    }
  }

  CudaRank place_;
  cuda::Queue queue_;
  mutable cuda::MatmulQueue matmuls_;
  std::array<CudaEvent, kMarks> marks_;
  Buffer workspace_;  // the matmul kernels' workspace, followed by the other kernels' scratch memory
  GraphCache graphs_;
};

}  // namespace ampflash
