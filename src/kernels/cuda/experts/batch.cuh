// The arguments of a grouped matmul, and one thread block's share of it. A "pair" is a row together with one of its
// chosen experts, and a batch is up to 32 pairs that have the same expert. A block multiplies one batch by one strip
// (128 outputs) of that expert's weights, over all inputs. There is no split-K, and batches of every size add a row's
// terms in the same order, so a row's bits do not depend on the other rows.
#pragma once

#include "kernels/cuda/linear/stage.cuh"
#include "kernels/expert_workspace.h"

namespace ampflash::cuda {

inline constexpr int kExpertThreads = kStripThreads;
inline constexpr int kExpertWarps = kExpertThreads / kWarpSize;
// The shared memory of one block, sized so that two fit on an RTX 3090's SM. CUDA reserves 1 KiB for each block, and
// kMaxSharedBytes already leaves out the first block's.
inline constexpr int kExpertSharedBytes = (kMaxSharedBytes - 1024) / 2;

// Prefetches `bytes` into L2. `threads` threads share the work, and this one has the index `thread`.
__device__ __forceinline__ void prefetch_bytes(const void* first, int bytes, int thread, int threads) {
  constexpr int kFetchBytes = 64;
#pragma unroll 1
  for (int offset = thread * kFetchBytes; offset < bytes; offset += threads * kFetchBytes)
    prefetch_l2(static_cast<const std::byte*>(first) + offset);
}

struct GroupedMatmul {
  Matrix weights;                       // the first expert's; the other experts' tiles follow in memory
  const void* x = nullptr;              // activations: bf16, or int8 in the layout described at Int8Groups
  int pairs_in_row = 1;                 // how many consecutive pairs read the same row of `x`
  Bf16* out = nullptr;                  // one row for each pair
  Epilogue epilogue = Epilogue::kBf16;  // kFloat is not supported
  ExpertBatch* batches = nullptr;       // null: there is one expert, and its pairs are 0 to `rows` - 1
  int rows = 0;
  // The host computes the fields below, to spare each block the divisions.
  int blocks = 0;
  int strips = 0;
  int steps = 0;
  size_t strip_bytes = 0;
};

class BlockBatch {
 public:
  __device__ __forceinline__ BlockBatch(const GroupedMatmul& matmul, unsigned block) {
    static_assert(ExpertBatch::kMostRows == kWarpSize, "each lane holds one pair");
    index = static_cast<int>(block / matmul.strips);
    const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
    int expert = 0;
    if (matmul.batches != nullptr) {
      const ExpertBatch& batch = matmul.batches[index];
      expert = batch.expert;
      rows = batch.rows;
      own_pair_ = batch.pairs[lane];
    } else {
      rows = min(matmul.rows - index * ExpertBatch::kRoundRows, ExpertBatch::kRoundRows);
      own_pair_ = index * ExpertBatch::kRoundRows + lane;
    }
    strip = static_cast<int>(block) - index * matmul.strips;
    tiles = matmul.weights.tiles + (int64_t{expert} * matmul.strips + strip) * matmul.strip_bytes;
  }

  // The index of the batch's `row`-th pair, or an arbitrary value if `row` >= `rows`. The whole warp must call it.
  [[nodiscard]] __device__ int pair(int row) const { return __shfl_sync(kAllLanes, own_pair_, row); }

  int index;
  int rows;
  int strip;
  const std::byte* tiles;

 private:
  int own_pair_;
};

}  // namespace ampflash::cuda
