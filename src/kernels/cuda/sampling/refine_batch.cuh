// What the two steps of logit refinement pass to each other in scratch memory. kernels/refinement.h gives the method,
// refine_seeds.cu has step 1, and refine_contenders.cu has step 2.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/operations.h"
#include "kernels/refinement.h"

namespace ampflash::cuda::refine {

inline constexpr int kMaxSeeds = seeds_for(kMaxRefinedTopK);
inline constexpr int kMaxGroups = kMaxHiddenSize / Remainders::kGroupSize;
inline constexpr int kBatchRows = 16;

// The sums over the LM head's input that the error bound needs (GroupMoments), stored as bf16 mma operands. For
// precision, GroupMoments::dither takes two bf16 values: its rounded value (kDither) and the rest (kDitherRest).
enum Moment : uint8_t { kDither, kDitherRest, kSquares, kMoments };

// The scratch memory of kBatchRows consecutive rows.
struct alignas(256) Batch {
  float peaks[kBatchRows][kTokenClasses];
  Bf16 moments[kMoments][kBatchRows][kMaxGroups];
  // A remainder weight is (4-bit code - dither), but the kernels multiply the head's input x by (code - 8). To correct
  // that, they subtract this: each quantization group's sum of (dither - 8) * x.
  float offsets[kMaxGroups][kBatchRows];
  // For each token class (id modulo kTokenClasses) that has a seed: the highest of its seeds' refined logits.
  float seeds[kBatchRows][kMaxSeeds];
  int seed_counts[kBatchRows];
  uint32_t finished_blocks[kBatchRows];
  float floors[kBatchRows];
  int contender_count;
};

// Step 1: refines each row's highest rough logits (the seeds), and fills `batches` for step 2. A drafter skips step 2,
// so its refined logits are written straight back to `args.logits`.
void run_seeds(const RefineArgs& args, Batch* batches, const Queue& queue);

}  // namespace ampflash::cuda::refine
