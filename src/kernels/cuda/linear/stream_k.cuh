// Stream-K: how a GEMM is divided among thread blocks that are all resident at once.
//
// A job is one output tile: 256 output channels (a panel) for one block of rows. A step is one weight tile along K. In
// large matmuls, thread blocks first take whole jobs, in full waves. The remaining jobs' steps are then divided into
// equal shares, one for each thread block, so that any shape keeps every SM busy:
//
//   jobs     |        0        |        1        |        2        |
//   shares   |    0     |    1     |    2     |    3     |    4    |
//
// In decoding there are no waves and only one block of rows. The shares then depend only on the weights' shape and the
// SM count, so the order of additions is the same for every batch size.
#pragma once

#include <algorithm>

#include "kernels/cuda/divisor.h"

namespace ampflash::cuda {

struct Job {
  int panel;
  int row_block;
};

struct WorkSplit {
  static constexpr int kPatchRowBlocks = 8;  // the height, in blocks of rows, of the output rectangles in job()

  WorkSplit() = default;
  // Each thread block's share of the work is at least `fewest_steps` steps along K, unless there are fewer in all.
  WorkSplit(int panels, int row_blocks, int steps, int most_blocks, bool has_waves, int fewest_steps)
      : panels(panels), row_blocks(row_blocks), steps(steps), waves(has_waves ? panels * row_blocks / most_blocks : 0) {
    const int shared_steps = (panels * row_blocks - waves * most_blocks) * steps;
    shares = std::clamp(shared_steps / fewest_steps, 1, most_blocks);
    blocks = waves > 0 ? most_blocks : shares;
    share_steps = shared_steps / shares;
    longer_shares = shared_steps % shares;
    per_job = Divisor(steps);
    per_share = Divisor(std::max(share_steps, 1));
    per_longer_share = Divisor(share_steps + 1);
    per_patch = Divisor(kPatchRowBlocks * panels);
    per_last_height = Divisor(std::max(row_blocks % kPatchRowBlocks, 1));
    for (int step = 0; step < shared_steps; step += steps) {
      most_sharers = std::max(most_sharers, share_of(step + steps - 1) - share_of(step) + 1);
    }
  }

  int panels;
  int row_blocks;
  int steps;  // the steps along K that one output tile takes
  int waves;
  int blocks;
  int shares;
  int share_steps;
  int longer_shares;     // how many of the shares, from share 0 on, have share_steps + 1 steps
  int most_sharers = 1;  // the most thread blocks that split one output tile along K
  Divisor per_job;
  Divisor per_share;
  Divisor per_longer_share;
  Divisor per_patch;
  Divisor per_last_height;

  // The first step of stream-K share `share`. Steps are numbered consecutively through all the output tiles that remain
  // after the full waves. For a `share` past the last one, returns the total number of those steps.
  [[nodiscard]] __device__ int first_step(int share) const {
    return min(share, shares) * share_steps + min(share, longer_shares);
  }

  [[nodiscard]] __host__ __device__ int share_of(int step) const {
    return step < longer_shares * (share_steps + 1) ? per_longer_share.divide(step)
                                                    : per_share.divide(step - longer_shares);
  }

  // Orders the output tiles so that those computed at the same time form a compact rectangle of the output. Their
  // thread blocks then read the same weights and activations at about the same time, and so find them in L2.
  [[nodiscard]] __device__ Job job(int index) const {
    const int first = per_patch.divide(index) * kPatchRowBlocks;
    const int within = index - first * panels;
    if (first + kPatchRowBlocks <= row_blocks) return {within / kPatchRowBlocks, first + within % kPatchRowBlocks};
    return {per_last_height.divide(within), first + per_last_height.remainder(within)};
  }
};

// The range of steps along K that one thread block computes for one output tile (`job`).
struct Stretch {
  Job job;
  int first_step;
  int steps;       // 0 once the block has no more work
  int last_share;  // the last stream-K share (one block's work) that contributes to this output tile
};

// Which share of the stream-K work this block takes. The block that has an output tile's first step waits for the
// partial sums of the higher-numbered shares. Shares are dealt in reverse, so that a block waits only for blocks with
// lower indices, which start first. That avoids a deadlock if not all blocks turn out to be resident.
template <typename StageT>
__device__ int own_share(const WorkSplit& split) {
  return split.blocks - 1 - StageT::worker();
}

// The output tile, and the range along K, that hold the block's `position`-th step. They are recomputed when needed, so
// that the main loop keeps only `position` in a register.
template <typename StageT>
__device__ __forceinline__ Stretch stretch_at(const WorkSplit& split, int position) {
  constexpr bool kTall = StageT::kTall;
  const int share = own_share<StageT>(split);
  const int waves = kTall ? split.waves : 0;
  const int shared_position = position - waves * split.steps;
  const bool whole = kTall && shared_position < 0;
  const int first = split.first_step(share);
  const int end = split.first_step(share + 1);
  const int count = split.per_job.divide(whole ? position : first + shared_position);
  const int index = whole ? count * split.blocks + static_cast<int>(blockIdx.x) : waves * split.blocks + count;
  const Job job = kTall ? split.job(index) : Job{index, 0};
  if (whole) return {job, 0, split.steps, share};
  const int job_start = count * split.steps;
  const int steps = first + shared_position < end ? min(end, job_start + split.steps) - max(first, job_start) : 0;
  return {job, max(first - job_start, 0), steps, split.share_of(job_start + split.steps - 1)};
}

}  // namespace ampflash::cuda
