// Blocks that share a job leave their sums in the workspace, and the last to finish adds them in block order.
#pragma once

#include "kernels/cuda/linear/tile_product.cuh"
#include "kernels/cuda/linear/work_split.cuh"

namespace ampflash::cuda {

inline constexpr int kMaxSharedRowTiles = 8;

struct SharedSums {
  int* arrivals;  // [first block of a job][warp]; zero between launches
  float4* parts;  // [block][whether the job began before the block's piece][row tile][half][thread]

  static size_t arrival_bytes(int blocks) { return round_up<size_t>(sizeof(int) * blocks * kLinearWarps, 256); }
  static size_t bytes(int blocks) {
    return arrival_bytes(blocks) + sizeof(TileSums) * blocks * 2 * kMaxSharedRowTiles * kLinearThreads;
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
