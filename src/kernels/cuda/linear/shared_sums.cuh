// How pieces that share a job add up their sums.
//
// The piece with the job's first step owns it, and comes to it last. The others come to it first, and post their sums
// before they do anything else. A posted word is its own flag, since an empty one is zero and a full one never is:
// that takes one trip through the L2 cache, where a fence and a counter would take three.
#pragma once

#include "kernels/cuda/linear/tile_product.cuh"

namespace ampflash::cuda {

inline constexpr int kMaxRowTiles = 8;

class SharedSums {
 public:
  static size_t bytes(int pieces) { return sizeof(uint4) * pieces * kPieceChunks; }

  explicit SharedSums(std::byte* zeroed) : chunks_(reinterpret_cast<uint4*>(zeroed)) {}

  // Bits are inverted: all ones is a NaN that no arithmetic yields.
  template <int kRowTiles>
  __device__ void post(const TileSums (&sums)[kRowTiles], int piece) const {
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      const float (&sum)[4] = sums[i / 2].at[i % 2];
      store(chunk(piece, i),
            {~__float_as_uint(sum[0]), ~__float_as_uint(sum[1]), ~__float_as_uint(sum[2]), ~__float_as_uint(sum[3])});
    }
  }

  // Adds the pieces from `first` to `last` in order, and leaves their places empty for the next launch.
  template <int kRowTiles>
  __device__ void collect(TileSums (&sums)[kRowTiles], int first, int last) const {
    constexpr int kPieces = kRowTiles <= 2 ? 7 : kRowTiles <= 4 ? 4 : 1;  // requested at once, as registers allow
    for (; first <= last; first += kPieces) {
      uint4 posted[kPieces][2 * kRowTiles];
      while (!try_load(posted, first, last)) {
      }
#pragma unroll
      for (int ahead = 0; ahead < kPieces; ++ahead) {
        if (first + ahead > last) break;
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          float (&sum)[4] = sums[i / 2].at[i % 2];
          sum[0] += __uint_as_float(~posted[ahead][i].x);
          sum[1] += __uint_as_float(~posted[ahead][i].y);
          sum[2] += __uint_as_float(~posted[ahead][i].z);
          sum[3] += __uint_as_float(~posted[ahead][i].w);
          store(chunk(first + ahead, i), {});
        }
      }
    }
  }

 private:
  static constexpr int kPieceChunks = 2 * kMaxRowTiles * kLinearThreads;

  [[nodiscard]] __device__ uint4* chunk(int piece, int index) const {
    return chunks_ + (piece * kPieceChunks + index * kLinearThreads + threadIdx.x);
  }

  __device__ static void store(uint4* destination, uint4 words) {
    asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "r"(words.x), "r"(words.y),
                 "r"(words.z), "r"(words.w));
  }

  __device__ static uint4 load(const uint4* source) {
    uint4 words;
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(source));
    return words;
  }

  template <int kPieces, int kChunks>
  __device__ bool try_load(uint4 (&posted)[kPieces][kChunks], int first, int last) const {
#pragma unroll
    for (int i = 0; i < kPieces * kChunks; ++i) {
      const int piece = first + i / kChunks;
      posted[i / kChunks][i % kChunks] = piece <= last ? load(chunk(piece, i % kChunks)) : uint4{1, 1, 1, 1};
    }
    uint32_t least = 1;
#pragma unroll
    for (int i = 0; i < kPieces * kChunks; ++i) {
      const uint4 words = posted[i / kChunks][i % kChunks];
      least = min(least, min(min(words.x, words.y), min(words.z, words.w)));
    }
    return least != 0;
  }

  uint4* chunks_;
};

}  // namespace ampflash::cuda
