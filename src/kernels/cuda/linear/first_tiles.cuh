// Prefetches into L2 the weights that a matmul's blocks will read first. Weights depend on no earlier work, so memory
// can deliver them while a norm runs or a grid barrier waits.
#pragma once

#include <utility>

#include "kernels/cuda/linear/stage.cuh"
#include "kernels/cuda/linear/stream_k.cuh"

namespace ampflash::cuda {

// Prefetches into L2 the weights for a share's first two steps along K. A share is one block's work under stream-K.
// kPanelThreads threads must call it, each with its index as `thread`. On an RTX 3090, the prefetches of all shares
// together come to 2.8 MB, about half of L2.
__device__ __forceinline__ void prefetch_first_tiles(const Matrix& weights, const WorkSplit& split, int share,
                                                     int thread) {
  constexpr int kTiles = 2;
  constexpr int kFetchBytes = 64;
  const int step = split.first_step(share);
  const int panel = split.per_job.divide(step);
  const int strip = panel * kPanelStrips + thread / kStripThreads;
  if (strip >= weights.strips()) return;
  const int first = step - panel * split.steps;
  const int bytes = min(kTiles, split.steps - first) * weights.format.tile_bytes();
  const std::byte* tiles = weights.tiles + (int64_t{strip} * split.steps + first) * weights.format.tile_bytes();
#pragma unroll 1
  for (int offset = thread % kStripThreads * kFetchBytes; offset < bytes; offset += kStripThreads * kFetchBytes)
    prefetch_l2(tiles + offset);
}

// Returns what to prefetch for a matmul: the weights that its first launch reads, and their division among its blocks.
// Both are empty in prefill, where matmuls are not bound by memory and so need no prefetch.
std::pair<Matrix, WorkSplit> first_reads_of(const LinearArgs& args, const Queue& queue);

// Launches a norm, with extra blocks that prefetch for the matmul that follows it.
void add_norm(const AddNormArgs& args, const Matrix& next_weights, const WorkSplit& next_split, const Queue& queue);

}  // namespace ampflash::cuda
