// What the two steps of logit refinement pass to each other in scratch memory. An int4 LM head gives rough logits, and
// refining one adds the contribution of its weights' quantization errors (the remainders). Step 1 (refine_seeds.cu)
// refines a row's highest logits, called seeds. Step 2 (refine_contenders.cu) refines the others that may be in the top
// k, judged by a bound on their error. kernels/refinement.h gives the method.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/operations.h"
#include "kernels/refinement.h"

namespace ampflash::cuda::refine {

inline constexpr int kMaxSeeds = seeds_for(kMaxRefinedTopK);
inline constexpr int kMaxGroups = kMaxHiddenSize / Remainders::kGroupSize;
inline constexpr int kBatchRows = 16;

// The fields of GroupMoments, from which step 2 bounds a rough logit's error, stored as bf16 mma operands. For
// precision, GroupMoments::dither takes two bf16 values: its rounded value (kDither) and the rest (kDitherRest).
enum Moment : uint8_t { kDither, kDitherRest, kSquares, kMoments };

// The scratch memory of kBatchRows consecutive rows.
struct alignas(256) Batch {
  float peaks[kBatchRows][kTokenClasses];
  Bf16 moments[kMoments][kBatchRows][kMaxGroups];
  // A remainder is (4-bit code - dither), where the dither is a pseudo-random offset of its input channel. The kernels
  // multiply the head's input x by (code - 8) instead, and then subtract this: each group's sum of (dither - 8) * x.
  float offsets[kMaxGroups][kBatchRows];
  // A row's refined seed logits, `seed_counts[row]` of them, in no order. Of seeds whose token ids are equal modulo
  // kTokenClasses, only the highest is listed.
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
