// The list of operations. Each entry X(name, Args) gives Backend a member `name(const Args&)`, and declares the two
// kernels that the member launches:
//   void cpu::name(const Args&, ThreadPool&);
//   void cuda::name(const Args&, const Queue&);
// To add an operation, write its argument struct and both kernels, and list it here. A missing kernel fails the link.
// Arguments are copied when the work is queued, so their pointers must refer to the back end's memory only.
#pragma once

#include "kernels/attention.h"
#include "kernels/cells.h"
#include "kernels/delta_net.h"
#include "kernels/experts.h"
#include "kernels/operations.h"
#include "kernels/patches.h"
#include "kernels/refinement.h"
#include "kernels/round.h"

// Backend::linear and Backend::for_cells are not listed: they have other signatures, and are declared by hand.
#define AMPFLASH_OPERATIONS(X)        \
  X(embed, EmbedArgs)                 \
  X(add_norm, AddNormArgs)            \
  X(rope, RopeArgs)                   \
  X(attention, AttentionArgs)         \
  X(delta_net, DeltaNetArgs)          \
  X(experts, ExpertsArgs)             \
  X(sum_experts, SumExpertsArgs)      \
  X(expert_norm, ExpertNormArgs)      \
  X(sum_parts, SumPartsArgs)          \
  X(rope_patches, RopePatchesArgs)    \
  X(pool_patches, PoolPatchesArgs)    \
  X(add_layer_norm, AddLayerNormArgs) \
  X(refine_logits, RefineArgs)        \
  X(sample, SampleArgs)               \
  X(rank_tokens, RankArgs)            \
  X(open_blocks, BlockArgs)           \
  X(grow_trees, TreeArgs)             \
  X(accept, AcceptArgs)               \
  X(keep_paths, KeepPathArgs)
