#pragma once

#include <chrono>
#include <memory>

#include "backend/collective.h"
#include "backend/cuda_backend.h"
#include "kernels/cuda/host_all_reduce.h"

namespace ampflash {

// The pinned host memory through which tensor-parallel ranks exchange their partial sums.
struct HostAllReduceBuffers {
  HostAllReduceBuffers(Backend& backend, int ranks, int64_t capacity);

  int ranks;
  int64_t capacity;
  Buffer flags;
  Buffer parts;
};

// Runs the small all-reduces of decoding through pinned host memory. Passes all other calls on to `other_`.
class HostAllReduce final : public Collective {
 public:
  HostAllReduce(CudaBackend& backend, std::shared_ptr<HostAllReduceBuffers> buffers, std::unique_ptr<Collective> other);

  // All-reduces known values and checks the sums. All ranks must call this together, and all get the same result.
  bool passes_self_test();
  // Uses the host all-reduce from now on only if it passes the self-test and is faster than `other`. Returns whether it
  // was chosen. All ranks must call this together, and all get the same result.
  bool choose();

  void all_reduce(Bf16* data, int64_t size, bool row_invariant) override;
  void all_gather(void* parts, size_t part_bytes) override { other_->all_gather(parts, part_bytes); }
  void start_all_reduce(Bf16* data, int64_t size, int lane) override { other_->start_all_reduce(data, size, lane); }
  void finish_all_reduce(int lane) override { other_->finish_all_reduce(lane); }
  [[nodiscard]] bool overlaps() const override { return other_->overlaps(); }
  void check() const override;

  // How long a rank waits for another before it gives up.
  void set_timeout(std::chrono::nanoseconds timeout) { args_.timeout_nanoseconds = timeout.count(); }

 private:
  [[nodiscard]] bool timed_out() const;
  double seconds();

  CudaBackend& backend_;
  std::shared_ptr<HostAllReduceBuffers> buffers_;
  Buffer epochs_;
  Buffer test_data_;
  cuda::HostAllReduceArgs args_;
  bool in_use_ = true;
  // Declared last, so that it is destroyed before the buffers. Destroying it aborts any stuck NCCL call, which cudaFree
  // would otherwise wait for.
  std::unique_ptr<Collective> other_;
};

}  // namespace ampflash
