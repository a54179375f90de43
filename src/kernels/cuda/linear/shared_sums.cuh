// How pieces that share a job add up their sums.
//
// The piece with the job's first step owns it, and comes to it last. The others come to it first, and post their sums
// before they do anything else. Each warp has a flag of its own, so no block waits for its slowest warp.
#pragma once

#include "kernels/cuda/linear/stage.cuh"

namespace ampflash::cuda {

// The flags of a multiprocessor's warps, a sector apart. They lie in the same place for every shape, and are zero
// between launches.
inline constexpr int kFlagStride = 8;
inline constexpr int kMultiprocessorFlags = 2 * kStripThreads / kWarpSize * kFlagStride;

struct SharedSumsMemory {
  uint32_t* flags;
  float4* sums;
};

template <typename StageT>
class SharedSums {
 public:
  static constexpr int kChunks = 2 * StageT::kRowTiles;  // of a thread
  static constexpr int kPieceChunks = kChunks * StageT::kThreads;

  __device__ explicit SharedSums(SharedSumsMemory memory) : memory_(memory) {}

  __device__ __forceinline__ void post(const TileSums (&sums)[StageT::kRowTiles], int piece) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) __stcg(chunk(piece, i), sums[i / 2].of_row(i % 2));
    __syncwarp();
    if (threadIdx.x % kWarpSize == 0) raise_flag(piece);
  }

  // Adds the pieces from `first` to `last`, in order.
  __device__ __forceinline__ void collect(TileSums (&sums)[StageT::kRowTiles], int first, int last) const {
    for (int piece = first + static_cast<int>(threadIdx.x % kWarpSize); piece <= last; piece += kWarpSize) {
      while (load_acquire(flag(piece)) == 0) {
      }
      *flag(piece) = 0;
    }
    __syncwarp();
#pragma unroll 1
    for (; first <= last; first += kPiecesAtOnce) {
#pragma unroll
      for (int first_chunk = 0; first_chunk < kChunks; first_chunk += kChunksAtOnce) {
        add_posted(sums, first, last, first_chunk);
      }
    }
  }

 private:
  // What a thread requests before it waits, as registers allow.
  static constexpr int kChunksAtOnce = StageT::kTall ? kChunks / 2 : kChunks;
  static constexpr int kPiecesAtOnce = StageT::kTall ? 1 : std::min(32 / kChunks, 7);

  __device__ void raise_flag(int piece) const {
    asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(flag(piece)), "r"(1) : "memory");
  }

  __device__ static uint32_t load_acquire(const uint32_t* flag) {
    uint32_t value = 0;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
  }

  [[nodiscard]] __device__ uint32_t* flag(int piece) const {
    const int warp = piece * (StageT::kThreads / kWarpSize) + static_cast<int>(threadIdx.x / kWarpSize);
    return memory_.flags + warp * kFlagStride;
  }

  [[nodiscard]] __device__ float4* chunk(int piece, int index) const {
    return memory_.sums + (piece * kPieceChunks + threadIdx.x) + index * StageT::kThreads;
  }

  __device__ __forceinline__ void add_posted(TileSums (&sums)[StageT::kRowTiles], int first, int last,
                                             int first_chunk) const {
    float4 posted[kPiecesAtOnce * kChunksAtOnce];
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce * kChunksAtOnce; ++i) {
      const int piece = first + i / kChunksAtOnce;
      // Adding -0 changes no bit, so the batches' size cannot show in a sum.
      posted[i] =
          piece <= last ? __ldcg(chunk(piece, first_chunk + i % kChunksAtOnce)) : float4{-0.0F, -0.0F, -0.0F, -0.0F};
    }
#pragma unroll
    for (int i = 0; i < kPiecesAtOnce * kChunksAtOnce; ++i) {
      const int index = first_chunk + i % kChunksAtOnce;
      sums[index / 2].of(0, index % 2) += posted[i].x;
      sums[index / 2].of(1, index % 2) += posted[i].y;
      sums[index / 2].of(2, index % 2) += posted[i].z;
      sums[index / 2].of(3, index % 2) += posted[i].w;
    }
  }

  SharedSumsMemory memory_;
};

}  // namespace ampflash::cuda
