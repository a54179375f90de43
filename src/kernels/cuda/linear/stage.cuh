// The GEMM's block shape, and the layout of one pipeline stage in shared memory: a tile of weights for each of the
// block's strips (128 output channels), and the activations that those tiles multiply.
#pragma once

#include <algorithm>

#include "kernels/cuda/device.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/vectors.cuh"
#include "kernels/operations.h"

namespace ampflash::cuda {

inline constexpr int kChunkBytes = 16;
inline constexpr int kTileRows = 8;     // rows in a row tile: activations are the n = 8 operand of mma
inline constexpr int kSlabInputs = 32;  // inputs in a slab, the part of K that two mma instructions (k = 16) cover
inline constexpr int kWarpOutputs = 32;
inline constexpr int kStripThreads = kStripOutputs / kWarpOutputs * kWarpSize;
inline constexpr int kPanelStrips = 2;
inline constexpr int kPanelThreads = kPanelStrips * kStripThreads;
inline constexpr uint32_t kBf16Ones = 0x3f803f80U;

// A thread block's shape, which is the same for all weight formats. A warp computes 32 outputs for all the block's
// rows.
template <Arithmetic kArithmeticOf, int kRowsOf, bool kFusedOf>
struct StageShape {
  static constexpr Arithmetic kArithmetic = kArithmeticOf;
  static constexpr bool kInt8Rows = kArithmetic == Arithmetic::kInt8 || kArithmetic == Arithmetic::kInt8PerToken;
  static constexpr int kRows = kRowsOf;
  static constexpr int kRowTiles = kRows / kTileRows;
  static constexpr bool kFused = kFusedOf;

  static constexpr bool kTall = kRows > kMaxShortRows;
  // Each SM computes 256 output channels at a time. With up to 32 rows, two thread blocks take 128 each, so that one
  // can compute while the other waits at a barrier. With more rows, one block takes all 256, which halves the reads of
  // activations. The fused kernel always uses one block, because grid barriers are faster with fewer blocks.
  static constexpr int kStrips = kRows > 32 || kFused ? kPanelStrips : 1;
  static constexpr int kResident = kPanelStrips / kStrips;
  static constexpr int kThreads = kStrips * kStripThreads;

  // A worker is the one or two thread blocks that together compute a panel (256 output channels). panel_thread() is the
  // thread's index in its worker, and worker() is the worker's index in the grid.
  __device__ static int panel_thread() { return static_cast<int>(blockIdx.x % kResident * kThreads + threadIdx.x); }
  __device__ static int worker() { return static_cast<int>(blockIdx.x / kResident); }
  __device__ static int strip_in(int panel) { return panel * kPanelStrips + panel_thread() / kStripThreads; }

  // The number of pipeline stages: as many as fit in a block's share of shared memory, from 2 to 6. Where two blocks
  // share an SM, CUDA reserves 1 KiB for the second. If even two stages do not fit in the share, the SM runs the two
  // blocks one after the other.
  static constexpr int count_for(int stage_bytes) {
    return std::clamp((kMaxSharedBytes - 1024 * (kResident - 1)) / kResident / stage_bytes, 2, 6);
  }

  // The index of a row's fp32 activation scale. A thread needs two rows' scales from each 8-row tile. In int8, those of
  // two consecutive tiles are adjacent, so that one load fetches all four.
  __device__ static int row_scale_index(unsigned row) {
    constexpr bool kPaired = kArithmetic == Arithmetic::kInt8;
    return static_cast<int>(kPaired ? row / 16 * 16 + row % 8 / 2 * 4 + row % 16 / 8 * 2 + row % 2 : row);
  }
};

// With kMayHaveZeros the stage has room for zero points, and MatrixFormat::has_zeros says at run time whether there are
// any.
template <Codec kCodecOf, int kGroupSizeOf, bool kMayHaveZerosOf, Arithmetic kArithmeticOf, int kRowsOf,
          bool kFusedOf = false>
struct Stage : StageShape<kArithmeticOf, kRowsOf, kFusedOf> {
  using Shape = StageShape<kArithmeticOf, kRowsOf, kFusedOf>;
  using Shape::kArithmetic, Shape::kInt8Rows, Shape::kRows, Shape::kStrips, Shape::kTall;

  static constexpr Codec kCodec = kCodecOf;
  static constexpr int kGroupSize = kGroupSizeOf;
  static constexpr bool kMayHaveZeros = kMayHaveZerosOf;
  using Fused = Stage<kCodec, kGroupSize, kMayHaveZeros, kArithmetic, kRows, true>;  // the fused kernel's variant

  static constexpr int kInputs = MatrixFormat{kCodec}.tile_inputs();
  static constexpr int kSlabs = kInputs / kSlabInputs;
  static constexpr int kGroups = MatrixFormat{kCodec, kGroupSize}.groups();
  static constexpr int kGroupSlabs = kGroupSize / kSlabInputs;
  // How many runs of 32 inputs (slabs) one load of int8 activations covers. A load never spans two quantization groups.
  static constexpr int kInt8Slabs = kArithmetic == Arithmetic::kInt8 && kGroupSlabs == 1 ? 1 : 2;
  static constexpr int kWordsPerEight = 8 / MatrixFormat{kCodec}.word_inputs();
  static constexpr int kWordRowBytes = kStripOutputs * 4;
  static constexpr int kZerosOffset = MatrixFormat{kCodec, kGroupSize}.zeros_offset();
  static constexpr int kTileBytes = MatrixFormat{kCodec, kGroupSize, kMayHaveZeros}.tile_bytes();

  // Whether one set of accumulators is rescaled at each quantization group, instead of summing each group in a second
  // set (see TileMatmul). In bf16, blocks of more than 64 rows (kTall) must rescale: they have no registers for a
  // second set. Smaller blocks rescale only where that is cheap (no groups, or groups of 128), so that their results
  // equal those of the tall blocks, bit for bit.
  static constexpr bool kRescalesTotal =
      kArithmetic == Arithmetic::kBf16 && (kTall || kGroups == 0 || kGroupSize == 128);

  static constexpr int kRowsOffset = kStrips * kTileBytes;
  static constexpr int kRowBytes = kInputs * (kInt8Rows ? 1 : 2);
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;
  static constexpr int kRowScalesOffset = kRowsOffset + kRows * kRowBytes;
  static constexpr int kRowScales = kArithmetic == Arithmetic::kInt8   ? kGroups
                                    : kArithmetic == Arithmetic::kFp16 ? 1
                                                                       : 0;
  static constexpr int kBytes = kRowScalesOffset + kRowScales * kRows * 4;
  static constexpr int kCount = Shape::count_for(kBytes);
  static_assert(kTileBytes - kTileCodeBytes <= kStripThreads * kChunkBytes, "one copy a thread moves the scales");

  // Swizzle for the packed weights, which are rows of 128 words, one word for each output. Eight lanes read two
  // adjacent 16-byte chunks from each of four such rows, and the XOR spreads those reads over all banks.
  __device__ static int codes_offset(int word_row, int chunk) {
    return word_row * kWordRowBytes + (chunk ^ (word_row / kWordsPerEight % 4 * 2)) * kChunkBytes;
  }

  // Swizzle for 16-bit activations. Eight lanes read 64 bytes from each of two rows; swapping the 64-byte halves in odd
  // rows puts the two reads in different banks.
  __device__ static int row_offset(int row, int chunk) {
    return kRowsOffset + (row * kRowChunks + (kRowChunks >= 8 ? chunk ^ (row % 2 * 4) : chunk)) * kChunkBytes;
  }

  __device__ static int row_scale_offset(unsigned row) { return kRowScalesOffset + 4 * Shape::row_scale_index(row); }
};

// A thread's place in the mma fragments. The thread
// - holds outputs 4 * column to 4 * column + 3 of its strip of 128;
// - reads inputs 8 * quarter to 8 * quarter + 7 of every 32, from row `line` of each 8-row tile;
// - accumulates rows 2 * quarter and 2 * quarter + 1 of each tile.
// A dot product may take its inputs in any order on which both operands agree. This order lets both be read with plain
// 16-byte loads.
struct Lane {
  int strip = static_cast<int>(threadIdx.x / kStripThreads);
  int column = static_cast<int>(threadIdx.x % kStripThreads / 4);
  int line = static_cast<int>(threadIdx.x % kWarpSize / 4);
  int quarter = static_cast<int>(threadIdx.x % 4);
};

// Returns `offset` through a shuffle that the compiler cannot see through, so that it stays in a register and is not
// recomputed from threadIdx in every step.
__device__ __forceinline__ int kept(int offset) {
  return __shfl_sync(kAllLanes, offset, static_cast<int>(threadIdx.x));
}

// The address of the pipeline's ring buffer, which is all of the kernel's shared memory. Compute addresses from it
// inside kept(), as in kept(ring_address() + offset). Otherwise newer GPUs reread it from a slow special register in
// every step.
__device__ __forceinline__ int ring_address() {
  extern __shared__ uint4 ring[];
  return static_cast<int>(shared_address(ring));
}

// A thread's accumulators for four outputs and two rows. at[0] and at[1] are the results of two mma instructions.
struct TileSums {
  float at[2][4];

  __device__ float& of(int output, int row) { return at[output / 2][output % 2 * 2 + row]; }
  [[nodiscard]] __device__ float4 of_row(int row) const {
    return {at[0][row], at[0][2 + row], at[1][row], at[1][2 + row]};
  }
};

}  // namespace ampflash::cuda
