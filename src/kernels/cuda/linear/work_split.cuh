// How a product is shared among blocks.
//
// A job is one strip of outputs for one block of rows, and takes a step for each tile. All steps stand in one line,
// and each block takes an equal piece of it, so that any shape fills any card:
//
//   jobs    |  0           |  1           |  2           |
//   blocks  |  0     |  1     |  2     |  3     |  4     |
//
// Blocks that share a job leave their sums in the workspace, and the last to finish adds them in block order. With one
// block of rows the pieces depend on the matrix and the card alone, which makes a row's sum independent of the others.
#pragma once

#include "kernels/cuda/linear/tile_product.cuh"

namespace ampflash::cuda {

inline constexpr int kMaxRowTiles = 16;

struct Job {
  int strip;
  int row_block;
};

struct WorkSplit {
  int strips;
  int row_blocks;
  int steps;  // of each job
  int blocks;

  [[nodiscard]] __host__ __device__ int total_steps() const { return strips * row_blocks * steps; }

  // The first `total % blocks` pieces are one step longer.
  [[nodiscard]] __device__ int first_step(int block) const {
    return block * (total_steps() / blocks) + min(block, total_steps() % blocks);
  }

  [[nodiscard]] __device__ int block_of(int step) const {
    const int shorter = total_steps() / blocks;
    const int longer_pieces = total_steps() % blocks;
    return step < longer_pieces * (shorter + 1) ? step / (shorter + 1) : (step - longer_pieces) / shorter;
  }

  // Jobs that run at the same time form a patch of a few row blocks by a few strips, and meet in the L2 cache.
  [[nodiscard]] __device__ Job job(int index) const {
    constexpr int kPatchRowBlocks = 8;
    if (row_blocks == 1) return {index, 0};
    const int first = index / (kPatchRowBlocks * strips) * kPatchRowBlocks;
    const int height = min(kPatchRowBlocks, row_blocks - first);
    const int within = index - first * strips;
    return {within / height, first + within % height};
  }
};

struct SharedSums {
  int* arrivals;  // [first block of a job][warp]; zero between launches
  float4* parts;  // [block][whether the job began before the block's piece][row tile][half][thread]

  static size_t arrival_bytes(int blocks) { return round_up<size_t>(sizeof(int) * blocks * kLinearWarps, 256); }
  static size_t bytes(int blocks) {
    return arrival_bytes(blocks) + sizeof(TileSums) * blocks * 2 * kMaxRowTiles * kLinearThreads;
  }

  // Returns whether this warp came last, and so now holds the whole job's sums.
  template <int kRowTiles>
  __device__ bool add_up(TileSums (&sums)[kRowTiles], const WorkSplit& split, int job) const {
    const int first = split.block_of(job * split.steps);
    const int last = split.block_of((job + 1) * split.steps - 1);
    const auto part_of = [&](int block) {
      return parts + (2 * block + (block > first ? 1 : 0)) * (2 * kRowTiles * kLinearThreads) + threadIdx.x;
    };
    float4* own = part_of(static_cast<int>(blockIdx.x));
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
      float (&sum)[4] = sums[i / 2].at[i % 2];
      __stcg(own + i * kLinearThreads, float4{sum[0], sum[1], sum[2], sum[3]});
      sum[0] = sum[1] = sum[2] = sum[3] = 0;
    }
    if (!arrives_last(arrivals + first * kLinearWarps + threadIdx.x / kWarpSize, last - first + 1)) return false;

    // Several blocks' parts are requested at once: each wait is a trip to the L2 cache.
    constexpr int kAtOnce = kRowTiles <= 2 ? 8 : kRowTiles <= 4 ? 4 : 1;
    for (int block = first; block <= last; block += kAtOnce) {
#pragma unroll
      for (int ahead = 0; ahead < kAtOnce; ++ahead) {
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i) {
          const float4 part = block + ahead <= last ? __ldcg(part_of(block + ahead) + i * kLinearThreads) : float4{};
          float (&sum)[4] = sums[i / 2].at[i % 2];
          sum[0] += part.x;
          sum[1] += part.y;
          sum[2] += part.z;
          sum[3] += part.w;
        }
      }
    }
    return true;
  }

 private:
  // The counter wraps to zero at the last arrival, ready for the next launch.
  __device__ static bool arrives_last(int* counter, int expected) {
    __syncwarp();
    int before = 0;
    if (threadIdx.x % kWarpSize == 0) {
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(counter), "r"(expected - 1)
                   : "memory");
    }
    __syncwarp();
    return __shfl_sync(kAllLanes, before, 0) == expected - 1;
  }
};

}  // namespace ampflash::cuda
