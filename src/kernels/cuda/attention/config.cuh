// The compile-time configuration of an attention kernel. A pair is one query row with one query head.
//
// A block holds one query tile and iterates over the keys 32 at a time. Its warps form a grid:
//
//                   slice 0   slice 1   slice 2   slice 3      a slice: a part of the head's dimensions
//     row group 0   warp 0    warp 1    warp 2    warp 3       a row group: 16 or 32 pairs
//     row group 1   warp 4    warp 5    warp 6    warp 7
//
// A warp keeps its part of the queries and of the output in registers throughout. Slicing the head makes head size 512
// fit in registers. Giving a warp 32 pairs, not 16, halves the reads of shared memory, which would otherwise starve the
// tensor cores.
#pragma once

#include <algorithm>

#include "kernels/attention_mask.h"
#include "kernels/cuda/attention/instructions.cuh"

namespace ampflash::cuda::flash {

struct Tiling {
  int head_dim;
  int slices = 1;
  int row_tiles = 1;  // mma tiles (16 query vectors each) that one warp computes
  int row_groups = 1;
  int stages = 1;  // pipeline stages: how many key tiles shared memory holds at once
  int resident_blocks = 1;
  bool compact_keys = false;
  bool parks_scores = false;  // spill the scores of a tile's first 16 keys to shared memory, to save registers
  bool holds_masks = false;   // keep the row masks in registers, to save shared memory
  bool can_merge = false;     // the kernel can merge its key splits itself (merge_in_place.cuh)
  int score_warps = 0;        // extra warps that run Q.K and the softmax a key tile ahead (specialized_kernel.cuh)
};

template <Tiling kTiling, Element kCached, AttentionShortcuts kShortcuts = AttentionShortcuts{}>
struct Config {
  static constexpr int kHeadDim = kTiling.head_dim;
  static constexpr int kSlices = kTiling.slices;
  static constexpr int kSliceDims = kHeadDim / kSlices;
  static constexpr int kRowTiles = kTiling.row_tiles;
  static constexpr int kGroupPairs = 16 * kRowTiles;
  static constexpr int kPairs = kGroupPairs * kTiling.row_groups;
  static constexpr int kWarps = kSlices * kTiling.row_groups;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kBlockThreads = kThreads + kTiling.score_warps * kWarpSize;
  static constexpr int kScoreLead = kTiling.score_warps > 0 ? 1 : 0;  // how many key tiles Q.K runs ahead of P.V
  static constexpr int kResidentBlocks = kTiling.resident_blocks;

  // An octet is 8 query vectors, or half the rows of an mma tile. Each thread holds part of one query of each octet.
  // Warps that share queries (and split the head's dimensions) divide the octets among them: an octet's owner computes
  // its softmax.
  static constexpr int kOctets = 2 * kRowTiles;
  static constexpr int kOwnedOctets = kOctets / kSlices;
  static_assert(kOwnedOctets * kSlices == kOctets);
  // How many of a key tile's four groups of 8 keys have their scores spilled to shared memory, to save registers.
  static constexpr int kParkedTiles = kTiling.parks_scores ? 2 : 0;

  static constexpr bool kHoldsMasks = kTiling.holds_masks;
  static constexpr bool kCanMerge = kTiling.can_merge;

  // With compact keys, only the dimensions that RoPE rotates are stored as keys, and Q.K reads the rest from the value
  // tile. Values are thus needed earlier, and get a second pipeline stage to arrive in time.
  static constexpr bool kCompactKeys = kTiling.compact_keys;
  static constexpr int kKeyDims = kCompactKeys ? kCompactKeyDims : kHeadDim;
  static constexpr int kKeyStages = kTiling.stages;
  static constexpr int kValueStages = kCompactKeys ? std::max(2, kKeyStages) : kKeyStages;
  // Whether a warp reads the other warps' partial Q.K scores before it starts fetching the next keys. Issuing cp.async
  // delays the shared-memory reads that follow it, which slows the compute-bound kernels, those with 32 pairs a warp.
  static constexpr bool kLateKeyFetch = kRowTiles > 1;

  static constexpr Element kElement = kCached;
  static constexpr bool kScaled = is_scaled(kCached);
  static constexpr bool kPacked = kCached == Element::kInt4;  // 4-bit tiles are expanded to int8 (loader.cuh)
  static constexpr int kElementBytes = kScaled ? 1 : 2;       // bytes for each dimension in shared memory
  static constexpr bool kFp16Sums = kShortcuts.fp16_value_sums;
  static constexpr bool kInt8Scores = kShortcuts.int8_scores;
  // Whether Q.K and P.V multiply in bf16. A quantized cache never does, even if the queries are bf16.
  static constexpr bool kBf16Scores = kCached == Element::kBf16;
  static constexpr bool kBf16Weights = kCached == Element::kBf16 && !kFp16Sums;
  static_assert(!kScaled || kKeyStages > 1, "the softmax needs the value scales before a single stage has landed");

  // Always equals `query_type`. A 16-bit cache has the queries' type, so kCached then gives it at compile time.
  static constexpr HalfType output_type(HalfType query_type) {
    return kScaled ? query_type : kCached == Element::kBf16 ? HalfType::kBf16 : HalfType::kFp16;
  }

  // Whether the mma instructions would stall on shared-memory reads. Spare registers then prefetch one more chunk of
  // keys or, with compact keys, the first two chunks of values. Each choice measured faster for its kernel.
  static constexpr bool kShortOfReads = !kScaled && kRowTiles > 1 && kSlices > 1;
  static constexpr int kKeysReadAhead = kShortOfReads && !kCompactKeys ? 2 : 1;
  static constexpr int kValuesReadAhead = kShortOfReads && kCompactKeys && !kFp16Sums ? 2 : 0;
};

// A quad is four consecutive lanes, which together hold one row of an mma fragment. quad() is 0 to 7.
__device__ __forceinline__ int quad() { return static_cast<int>(threadIdx.x % kWarpSize / 4); }
__device__ __forceinline__ int quad_lane() { return static_cast<int>(threadIdx.x % 4); }

// Returns `value`, which must be the same in all lanes. The reduction lets the compiler keep the result, and values
// derived from it, in uniform registers. That matters because the ordinary registers are all in use.
__device__ __forceinline__ int uniform(int value) { return __reduce_max_sync(kAllLanes, value); }

// A thread's indices: its warp within the block, and its lane within the mma fragments. Rarely executed code constructs
// a new Seat, so that the indices are recomputed there and do not occupy registers through the main loop.
template <typename C>
struct Seat {
  int warp = uniform(static_cast<int>(threadIdx.x / kWarpSize));

  [[nodiscard]] __device__ int slice() const { return warp & (C::kSlices - 1); }
  [[nodiscard]] __device__ int row_group() const { return static_cast<int>(static_cast<uint32_t>(warp) / C::kSlices); }

  // The index within the query tile of this thread's query in `octet` (a group of 8 queries). The XOR renumbers the
  // octets for each warp, so that those whose softmax the warp computes are always 0 to kOwnedOctets - 1. Register
  // arrays can then be indexed by constants.
  [[nodiscard]] __device__ int pair(int octet) const {
    return row_group() * C::kGroupPairs + (octet ^ slice() * C::kOwnedOctets) * 8 + quad();
  }
};

}  // namespace ampflash::cuda::flash
