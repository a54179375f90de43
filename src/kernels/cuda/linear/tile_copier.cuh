// Copies weight tiles from global memory into a pipeline stage. The 128 threads that compute a strip (128 output
// channels) copy that strip's tile together.
#pragma once

#include "kernels/cuda/linear/ggml_stage.cuh"

namespace ampflash::cuda {

inline constexpr int kTileBytesAtOnce = kStripThreads * kChunkBytes;

// A predicated cp.async. Without a branch, the compiler can interleave the copies with the arithmetic.
__device__ __forceinline__ void copy_async_if(bool wanted, int place, const std::byte* source) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(place),
               "l"(source), "r"(static_cast<int>(wanted)));
}

// The first 16-byte chunk of a tile that this thread copies.
__device__ inline int own_tile_chunk() { return static_cast<int>(threadIdx.x % kStripThreads); }

// The shared-memory address of the tile of this thread's strip, in pipeline stage 0.
template <typename StageT>
__device__ int own_tile_place() {
  return ring_address() +
         (StageT::kStrips == 1 ? 0 : static_cast<int>(threadIdx.x / kStripThreads)) * StageT::kTileBytes;
}

template <typename StageT>
class TileCopier {
 public:
  // `format` must outlive the copier.
  __device__ explicit TileCopier(const MatrixFormat& format) : format_(format) {
    constexpr int kRowChunks = StageT::kWordRowBytes / kChunkBytes;
    const int tile = own_tile_place<StageT>();
#pragma unroll
    for (int i = 0; i < StageT::kWordsPerEight; ++i) {
      const int chunk = i * kStripThreads + own_tile_chunk();
      codes_places_[i] =
          kept(tile + StageT::codes_offset(chunk / kRowChunks, chunk % kRowChunks) - i * kTileBytesAtOnce);
    }
    scales_place_ = kept(tile + kTileCodeBytes + own_tile_chunk() * kChunkBytes);
  }

  [[nodiscard]] __device__ int tile_bytes() const {
    return StageT::kMayHaveZeros && format_.has_zeros ? StageT::kTileBytes : StageT::kZerosOffset;
  }

  // Starts this thread's copies of one tile, if `wanted`. `stage` is the pipeline stage's offset in shared memory, and
  // `source` points at chunk own_tile_chunk() of the tile.
  __device__ void copy(int stage, const std::byte* source, bool wanted) const {
#pragma unroll
    for (int i = 0; i < kTileCodeBytes / kTileBytesAtOnce; ++i) {
      copy_async_if(wanted, stage + (codes_places_[i % StageT::kWordsPerEight] + i * kTileBytesAtOnce),
                    source + i * kTileBytesAtOnce);
    }
    if constexpr (StageT::kGroups > 0) {
      copy_async_if(kTileCodeBytes + own_tile_chunk() * kChunkBytes < tile_bytes() && wanted, stage + scales_place_,
                    source + kTileCodeBytes);
    }
  }

 private:
  const MatrixFormat& format_;
  // The shared-memory addresses, in pipeline stage 0, to which this thread copies codes and scales.
  int codes_places_[StageT::kWordsPerEight] = {};  // one address for each swizzle pattern among the thread's chunks
  int scales_place_ = 0;
};

// A ggml tile is stored in the order in which threads read it, so it needs no swizzle.
template <HoldsGgml StageT>
class TileCopier<StageT> {
 public:
  __device__ explicit TileCopier(const MatrixFormat& format)
      : bytes_(StageT::kHasOneFormat ? StageT::kTileBytes : kept(format.ggml.tile_bytes())),
        place_(kept(own_tile_place<StageT>() + own_tile_chunk() * kChunkBytes)) {}

  [[nodiscard]] __device__ int tile_bytes() const { return bytes_; }

  __device__ void copy(int stage, const std::byte* source, bool wanted) const {
    constexpr int kLeastBytes = StageT::kSmallest.tile_bytes();
#pragma unroll
    for (int first = 0; first < StageT::kTileBytes; first += kTileBytesAtOnce) {
      const bool exists = first + kTileBytesAtOnce <= kLeastBytes || first + own_tile_chunk() * kChunkBytes < bytes_;
      copy_async_if(exists && wanted, stage + place_ + first, source + first);
    }
  }

 private:
  int bytes_;
  int place_;
};

}  // namespace ampflash::cuda
