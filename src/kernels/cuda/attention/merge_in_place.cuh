// The blocks that split a query tile's keys merge their results inside the attention kernel. That saves launching the
// merge kernel, which matters when attention itself takes little time. The blocks wait for each other, so the launch
// must be cooperative.
#pragma once

#include "kernels/cuda/attention/config.cuh"
#include "kernels/cuda/attention/split_merger.cuh"
#include "kernels/cuda/grid_barrier.cuh"

namespace ampflash::cuda::flash {

// A block writes this value to a flag to tell another block that its key split is done. The workspace is not
// initialised, so this is a pattern that other data will not contain by chance. Each flag's reader clears it for the
// next launch.
inline constexpr uint64_t kArrived = 0xd6e8feb86659fd93;

__device__ inline void meet_other_splits(const Launch& launch) {
  const int tile = slot_in_launch() * launch.args.kv_heads + kv_head();
  const auto word = [&](int receiver, int sender) {
    return launch.arrivals + ((tile * kMergedInPlace + receiver) * kMergedInPlace + sender);
  };
  __syncthreads();
  if (const auto other = static_cast<int>(threadIdx.x); other < launch.splits) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(word(other, key_split())), "l"(kArrived) : "memory");
    spin_until([&] {
      uint64_t seen = 0;
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(word(key_split(), other)) : "memory");
      return seen == kArrived;
    });
    *word(key_split(), other) = 0;
  }
  __syncthreads();
}

// Merges the key splits of a query tile. Its (row, head) pairs are divided among the warps of all the splits' blocks. A
// warp covers a whole head, so that merging a pair takes one round trip to memory.
template <typename C>
__device__ __forceinline__ void merge_in_place(const Launch& launch, const QueryTile& tile) {
  static_assert(C::kHeadDim <= kMergeLaneDims * kWarpSize);
  const HalfType type = C::output_type(launch.args.type);
  meet_other_splits(launch);
  const int first = static_cast<int>(threadIdx.x / kWarpSize) * launch.splits + key_split();
#pragma unroll 1
  for (int pair = first; pair < tile.pairs; pair += C::kWarps * launch.splits) {
    // Lanes past the head's size repeat the last lane's loads and stores, which avoids a branch before the loads.
    SplitMerger<1, kMergedInPlace> merger(launch, type, pair,
                                          min(kMergeLaneDims * lane(), launch.partials.dims - kMergeLaneDims));
    merger.add_all();
    merger.store(tile.locate(launch, pair));
  }
}

}  // namespace ampflash::cuda::flash
