// The parameters that the host passes to the attention kernels, and how the work is divided.
//
// A pair is one query row with one query head. A sequence's pairs that share a KV head are packed, row by row, into
// query tiles, so that one read of the keys serves them all. The grid is (KV head, slot, key split). A slot is one
// query tile of some sequence, or is idle. Key splits divide a tile's keys among blocks, as in flash-decoding.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/numbers.h"
#include "kernels/attention.h"
#include "kernels/cuda/device.h"
#include "kernels/cuda/divisor.h"

namespace ampflash::cuda::flash {

// A launch serves only the sequences that have between `least` and `most` rows.
struct RowRange {
  int least;
  int most;
};

// Each key split's normalised output, and the log2 of its softmax denominator, which weights it in the merge. Both
// arrays are indexed by query tile, then KV head, then query within the tile, then split.
struct Partials {
  // Outputs are stored in the order of the mma accumulators, which saves shuffles. Four lanes share each group of this
  // many dimensions, and each lane stores its 8 dimensions side by side.
  static constexpr int kGroupDims = 32;

  // A lane holds its 8 dimensions of a group of kGroupDims as four words of two 16-bit values. Returns the first
  // dimension in word `word`, counted from the group's start. The mma accumulators' order differs between 16-bit and
  // quantized caches.
  static AMPFLASH_HOST_DEVICE int dim_in_group(CacheCodec codec, int quad_lane, int word) {
    return element_bytes(codec) == 2 ? 8 * word + 2 * quad_lane : word / 2 * 16 + 4 * quad_lane + word % 2 * 2;
  }

  uint16_t* outputs = nullptr;
  float* log_weights = nullptr;
  int pairs = 0;
  int dims = 0;  // the head size, rounded up to a multiple of kGroupDims
};

// A cache tensor's strides in bytes. `page` and `token` are 32-bit, so that computing a token's address takes only two
// multiply-add instructions.
struct ByteStrides {
  const char* data = nullptr;
  int64_t head = 0;
  uint32_t page = 0;
  uint32_t token = 0;
};

struct CacheSource {
  ByteStrides elements;
  ByteStrides scales;
  int head_bytes = 0;
};

struct Launch {
  AttentionArgs args;
  RowRange rows{};
  Divisor group;  // query heads for each KV head
  Divisor page_tokens;
  int tile_pairs = 0;
  // Each sequence normally gets this many query tiles in the grid (slots), enough for the longest. If that would leave
  // too many blocks idle, `packed` is set and each sequence gets only about as many as it needs.
  Divisor slots_per_sequence;
  bool packed = false;
  // Blocks take the query tiles in reverse order, as last_slot - blockIdx.y. The last rows see the most keys under a
  // causal mask, so they should start first.
  int last_slot = 0;
  // The number of blocks that share a query tile's keys (flash-decoding). Keys are assigned round-robin in runs of
  // `run_keys`: with 2 splits and runs of 64, split 0 gets keys 0-63, 128-191 and so on. The splits thus get nearly
  // equal work without the host knowing the context's length.
  int splits = 1;
  int run_keys = 0;    // a power of two, and at least kKeyTile
  int run_shift = 0;   // log2(run_keys)
  Divisor round_keys;  // the keys in one round-robin cycle: splits * run_keys
  CacheSource keys;
  CacheSource values;
  Partials partials;
  // Whether the merge kernel must add the splits' results one after another, and not as parallel sums. The attention
  // kernel uses that order when it merges the splits itself, so a row gets the same bits whichever kernel merges.
  bool merges_in_order = false;
  // The flags with which a query tile's key splits wait for each other before they merge their results. Indexed by
  // tile, then waiting split, then finished split. Null if the separate merge kernel is used.
  uint64_t* arrivals = nullptr;
  float cap_factor = 0;    // the soft cap computes tanh(Q.K * cap_factor); 0 for no cap
  float score_factor = 0;  // a softmax weight is proportional to exp2(score_factor * (Q.K, or the cap's tanh))
};

struct Kernel {
  void (*start)(const Launch& launch, dim3 blocks, const Queue& queue);
  int tile_pairs;
  int resident_blocks;  // how many blocks fit on one SM of an RTX 3090
  bool can_merge;
};

// Each picks the kernel for one KV cache type. `pairs` is the number of query vectors that share a KV head: a
// sequence's expected query tokens times the GQA group size.
Kernel bf16_kernel(const AttentionArgs& args, int pairs);
Kernel fp16_kernel(const AttentionArgs& args, int pairs);
Kernel int8_kernel(const AttentionArgs& args, int pairs);
Kernel fp8_kernel(const AttentionArgs& args, int pairs);
Kernel int4_kernel(const AttentionArgs& args, int pairs);
// The warp-specialized kernel, for Gemma's global layers with an int8 or int4 cache and Q.K in int8.
Kernel specialized_kernel(const AttentionArgs& args);

inline constexpr int kMergedAtOnce = 32;   // splits that the merge kernel reads in one round trip to memory
inline constexpr int kMergedInPlace = 12;  // the most splits that the attention kernel merges itself

void merge_splits(const Launch& launch, int slots, const Queue& queue);

}  // namespace ampflash::cuda::flash
