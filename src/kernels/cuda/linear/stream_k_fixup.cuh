// The stream-K fix-up: blocks that split a job (one output tile) along K add up their partial sums inside the kernel.
// It is used whenever the sums cannot be left to the next kernel.
//
// The block that has a job's first step along K owns the job and writes its output. That job is the last in the owner's
// share and the first in the other blocks' shares, so their partial sums are usually ready by the time the owner needs
// them. Each thread passes its sums through its own slots in global memory (split_k_slot.cuh), so no block-wide barrier
// is needed.
#pragma once

#include "kernels/cuda/grid_barrier.cuh"
#include "kernels/cuda/linear/split_k_slot.cuh"
#include "kernels/cuda/linear/stage.cuh"

namespace ampflash::cuda {

template <typename StageT>
class StreamKFixup {
 public:
  static constexpr int kChunks = 2 * StageT::kRowTiles;  // a thread's partial sums fill this many float4
  static constexpr int kShareChunks = kChunks * kPanelThreads;

  __device__ explicit StreamKFixup(float4* slots) : slots_(slots) {}

  __device__ __forceinline__ void post(const TileSums (&sums)[StageT::kRowTiles], int share) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) post_slot(chunk(share, i), sums[i / 2].of_row(i % 2));
  }

  // Waits for the partial sums of the blocks with stream-K shares `first` to `last`, and adds them in that order, so
  // the result is reproducible.
  __device__ __forceinline__ void collect(TileSums (&sums)[StageT::kRowTiles], int first, int last) const {
#pragma unroll 1
    for (; first <= last; first += kSharesAtOnce) {
#pragma unroll
      for (int first_chunk = 0; first_chunk < kChunks; first_chunk += kChunksAtOnce) {
        add_posted(sums, first, last, first_chunk);
      }
    }
  }

 private:
  static constexpr bool kIsCrowded =
      StageT::kCodec == Codec::kGgml || (StageT::kArithmetic == Arithmetic::kInt8 && StageT::kGroupSize < 128);
  // A thread polls for as many partial sums together as fit in its registers: kChunksAtOnce float4 from each of
  // kSharesAtOnce other blocks.
  static constexpr int kChunksAtOnce = StageT::kTall ? kChunks / (kIsCrowded ? 4 : 2) : kChunks;
  static constexpr int kSharesAtOnce = StageT::kTall ? 1 : std::clamp(16 / kChunks, 1, 4);
  static constexpr int kAtOnce = kSharesAtOnce * kChunksAtOnce;

  [[nodiscard]] __device__ float4* chunk(int share, int index) const {
    return slots_ + (share * kShareChunks + StageT::panel_thread()) + index * kPanelThreads;
  }

  __device__ __forceinline__ void add_posted(TileSums (&sums)[StageT::kRowTiles], int first, int last,
                                             int first_chunk) const {
    const auto exists = [&](int i) { return i < kChunksAtOnce || first + i / kChunksAtOnce <= last; };
    const auto slot = [&](int i) { return chunk(first + i / kChunksAtOnce, first_chunk + i % kChunksAtOnce); };
    uint4 words[kAtOnce];
    spin_until([&] {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) words[i] = exists(i) ? peek_slot(slot(i)) : uint4{1, 1, 1, 1};
      bool complete = true;
#pragma unroll
      for (const uint4& posted : words) complete &= has_arrived(posted);
      return complete;
    });
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (!exists(i)) break;
      clear_slot(slot(i));
      const float4 posted = slot_values(words[i]);
      const int index = first_chunk + i % kChunksAtOnce;
      sums[index / 2].of(0, index % 2) += posted.x;
      sums[index / 2].of(1, index % 2) += posted.y;
      sums[index / 2].of(2, index % 2) += posted.z;
      sums[index / 2].of(3, index % 2) += posted.w;
    }
  }

  float4* slots_;
};

}  // namespace ampflash::cuda
