// Key and value tiles in shared memory.
#pragma once

#include "kernels/cuda/attention/config.cuh"
#include "kernels/cuda/attention/instructions.cuh"
#include "kernels/cuda/attention/work.cuh"

namespace ampflash::cuda::flash {

inline constexpr int kChunkBytes = 16;
inline constexpr int kChunksPerLine = 8;  // a line of 128 bytes covers the 32 banks of shared memory
inline constexpr int kLineBytes = kChunkBytes * kChunksPerLine;

// A swizzled tile of kKeyTile keys or values, in 16-byte chunks. Shared memory serves 8 chunks at a time: for values,
// one chunk from each of 8 tokens, and for keys, 4 chunks from each of 2 tokens. To make both free of bank conflicts,
// the chunk index is XOR-ed with the token's low three bits, rotated right by one.
template <int kRowBytes>
struct CacheTile {
  static_assert(kRowBytes % kLineBytes == 0, "a key must cover whole lines");
  static constexpr int kStride = kRowBytes;

  uint4 chunks[kKeyTile][kRowBytes / kChunkBytes];

  [[nodiscard]] __device__ uint32_t address(int key, int chunk) const {
    return shared_address(chunks) + key * kRowBytes + (chunk ^ swizzle(key)) * kChunkBytes;
  }

  // Derives address(key + step, chunk) from address(key, chunk). `key` and `step` must have no set bit in common.
  static __device__ uint32_t later_key(uint32_t address, int step) {
    return (address ^ swizzle(step) * kChunkBytes) + step * kRowBytes;
  }

  // Derives address(key, chunk + step) from address(key, chunk), so that one address register serves a whole tile.
  // `chunk` and `step` must have no set bit in common.
  static __device__ uint32_t advance(uint32_t address, int step) {
    return (address ^ step % kChunksPerLine * kChunkBytes) + step / kChunksPerLine * kLineBytes;
  }

 private:
  static __device__ int swizzle(int key) { return (key & 1) << 2 | (key >> 1 & 3); }
};

template <int kStages, bool kScaled>
struct ScaleRing {
  float scales[kStages][kKeyTile];

  [[nodiscard]] __device__ const float* scales_at(Step step) const { return scales[step.index % kStages]; }
};

template <int kStages>
struct ScaleRing<kStages, false> {
  [[nodiscard]] __device__ const float* scales_at(Step /*step*/) const { return nullptr; }
};

// Adds room for a 4-bit cache's scales, which are packed into kWords 32-bit words for each token (cache_codes.h). A
// token's even-numbered words come first, then its odd-numbered ones. A lane needs only one of those two sets, and so
// gets it in one load.
template <int kStages, bool kScaled, int kWords>
struct ScaleWordRing : ScaleRing<kStages, kScaled> {
  alignas(kChunkBytes) uint32_t scale_words[kStages][kKeyTile][2][kWords / 2];
};

template <int kStages, bool kScaled>
struct ScaleWordRing<kStages, kScaled, 0> : ScaleRing<kStages, kScaled> {};

template <typename C, int kDims, int kStages>
struct TileRing : ScaleWordRing<kStages, C::kScaled, C::kPacked ? kDims / kInt4WordDims : 0> {
  static constexpr int kSize = kStages;
  static constexpr int kLines = kDims * C::kElementBytes / kLineBytes;  // 128-byte lines in one key or value
  using Tile = CacheTile<kDims * C::kElementBytes>;

  Tile tiles[kStages];

  [[nodiscard]] __device__ const Tile& tile_at(Step step) const { return tiles[step.index % kStages]; }
};

template <typename C>
using KeyRing = TileRing<C, C::kKeyDims, C::kKeyStages>;
template <typename C>
using ValueRing = TileRing<C, C::kHeadDim, C::kValueStages>;

}  // namespace ampflash::cuda::flash
