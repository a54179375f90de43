// One stage of the product's pipeline in shared memory: a tile of weights and the matching inputs of each row.
#pragma once

#include <algorithm>

#include "kernels/cuda/device.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/vectors.cuh"
#include "kernels/operations.h"

namespace ampflash::cuda {

inline constexpr int kWarpOutputs = 32;
inline constexpr int kLinearWarps = kStripOutputs / kWarpOutputs;
inline constexpr int kLinearThreads = kLinearWarps * kWarpSize;
// While one block of a multiprocessor waits at its barrier or unpacks codes, the other keeps the tensor cores busy.
inline constexpr int kResidentBlocks = 2;
inline constexpr int kResidentSharedBytes = (kMaxSharedBytes - 1024) / kResidentBlocks;  // a second block costs 1 KiB
inline constexpr int kChunkBytes = 16;
inline constexpr int kTileRows = 8;     // activation rows are the tensor core's narrow operand
inline constexpr int kSlabInputs = 32;  // a thread's 16-byte read of a row feeds two 16-deep instructions

// A thread's place in the tensor-core fragments. It holds outputs 4 * column to 4 * column + 3 of the strip, reads
// inputs 8 * quarter to 8 * quarter + 7 of each slab from row `line` of each row tile, and sums rows 2 * quarter and
// 2 * quarter + 1. Which input meets which fragment slot is free as long as both operands agree, and this choice lets
// both be read with plain 16-byte loads.
struct Lane {
  int column = static_cast<int>(threadIdx.x / 4);
  int line = static_cast<int>(threadIdx.x % kWarpSize / 4);
  int quarter = static_cast<int>(threadIdx.x % 4);
};

template <Codec kCodecOf, int kGroupSizeOf, int kRowTilesOf>
struct Stage {
  static constexpr Codec kCodec = kCodecOf;
  static constexpr int kGroupSize = kGroupSizeOf;
  static constexpr int kRowTiles = kRowTilesOf;
  static constexpr int kRows = kRowTiles * kTileRows;
  static constexpr int kInputs = MatrixFormat{kCodec}.tile_inputs();
  static constexpr int kSlabs = kInputs / kSlabInputs;
  static constexpr int kWordsPerEight = 8 / MatrixFormat{kCodec}.word_inputs();
  static constexpr int kZerosOffset = MatrixFormat{kCodec, kGroupSize}.zeros_offset();
  static constexpr int kRowsOffset = MatrixFormat{kCodec, kGroupSize, true}.tile_bytes();
  static constexpr int kRowBytes = kInputs * 2;
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;
  static constexpr int kWordRowChunks = kStripOutputs * 4 / kChunkBytes;
  static constexpr int kBytes = kRowsOffset + kRows * kRowBytes;
  static constexpr int kCount = std::clamp(kResidentSharedBytes / kBytes, 2, 6);
  static_assert(kRowsOffset - kTileCodeBytes <= kLinearThreads * kChunkBytes, "one copy a thread moves the scales");

  // Eight lanes read two neighbouring chunks from each of four word rows. The XOR spreads them over all banks.
  __device__ static int codes_offset(int word_row, int chunk) {
    return (word_row * kWordRowChunks + (chunk ^ (word_row / kWordsPerEight % 4 * 2))) * kChunkBytes;
  }

  // Eight lanes read half a bank line from each of two rows; odd rows swap the halves.
  __device__ static int row_offset(int row, int chunk) {
    return kRowsOffset + (row * kRowChunks + (kRowChunks >= 8 ? chunk ^ (row % 2 * 4) : chunk)) * kChunkBytes;
  }
};

}  // namespace ampflash::cuda
