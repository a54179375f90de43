// Prefill's all-reduces for two cards without peer-to-peer access. They should overlap with matmuls, but a prefill
// matmul holds every SM until it ends, so NCCL's kernel would have to wait. The copy engines need no SM: each card
// copies its values to pinned host memory and fetches the other card's from there. A short kernel between two matmuls
// then adds them.
#pragma once

#include <array>
#include <memory>

#include "backend/collective.h"
#include "backend/cuda_backend.h"

namespace ampflash {

// The pinned buffers and CUDA events that the two ranks share.
struct CopyAllReduceBuffers {
  // Data is copied in this many pieces, so that the peer can fetch one piece while the next is being sent.
  static constexpr int kPieces = 4;

  // One rank's send buffer and events for one all-reduce in flight. Each rank creates its own events, since an event
  // can be recorded only on its own card.
  struct End {
    Buffer outgoing;  // pinned
    std::array<CudaEvent, kPieces> sent;
    CudaEvent received;
  };

  // `capacity` is the longest message, in elements. Throws if that much memory cannot be pinned.
  CopyAllReduceBuffers(Backend& backend, int64_t capacity);

  int64_t capacity;
  std::array<std::array<End, 2>, 2> ends;  // indexed by [which of the two concurrent all-reduces][rank]
};

// Runs the asynchronous all-reduces as copies through pinned host memory. Passes all other calls on to `other_`.
class CopyAllReduce final : public Collective {
 public:
  // Both ranks must call this together, since it ends at a barrier.
  CopyAllReduce(CudaBackend& backend, std::shared_ptr<CopyAllReduceBuffers> buffers, std::unique_ptr<Collective> other);

  // All-reduces known values and checks the sums. Both ranks must call this together, and get the same result.
  bool passes_self_test();

  void start_all_reduce(Bf16* data, int64_t size, int lane) override;
  void finish_all_reduce(int lane) override;
  [[nodiscard]] bool overlaps() const override { return true; }

  void all_reduce(Bf16* data, int64_t size, bool row_invariant) override {
    other_->all_reduce(data, size, row_invariant);
  }
  void all_gather(void* parts, size_t part_bytes) override { other_->all_gather(parts, part_bytes); }
  void check() const override { other_->check(); }

 private:
  struct Lane {
    Buffer incoming;  // a copy of the other rank's values, on this card
    CudaEvent computed;
    Bf16* data = nullptr;  // the array being summed; null if there is none, or if `other_` sums it
    int64_t size = 0;
  };

  CudaBackend& backend_;
  int rank_;
  std::shared_ptr<CopyAllReduceBuffers> buffers_;
  Stream send_stream_;
  Stream receive_stream_;
  std::array<Lane, 2> lanes_;
  // Declared last, so that it is destroyed before the buffers. Destroying it aborts any stuck NCCL call, which cudaFree
  // would otherwise wait for.
  std::unique_ptr<Collective> other_;
};

}  // namespace ampflash
