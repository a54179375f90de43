// An attention block's share of the work: its (query row, head) pairs and its key tiles.
#pragma once

#include <climits>
#include <numbers>

#include "kernels/attention_mask.h"
#include "kernels/cuda/attention/instructions.cuh"
#include "kernels/cuda/attention/launch.h"

namespace ampflash::cuda::flash {

__device__ __forceinline__ int kv_head() { return static_cast<int>(blockIdx.x); }
__device__ __forceinline__ int slot_in_launch() { return static_cast<int>(blockIdx.y); }
__device__ __forceinline__ int key_split() { return static_cast<int>(blockIdx.z); }

struct RowAndHead {
  int64_t row;
  int head;
};

__device__ __forceinline__ const uint16_t* query_row(const AttentionArgs& args, RowAndHead place) {
  return static_cast<const uint16_t*>(args.q) + place.row * args.q_row_stride + place.head * args.q_head_stride;
}

__device__ __forceinline__ uint16_t* output_row(const AttentionArgs& args, RowAndHead place) {
  return static_cast<uint16_t*>(args.out) + place.row * args.out_row_stride + place.head * args.out_head_stride;
}

__device__ __forceinline__ void store_log_sum_exp(const AttentionArgs& args, RowAndHead place, float log2_weight) {
  if (args.log_sum_exp == nullptr) return;
  args.log_sum_exp[place.row * args.heads + place.head] = log2_weight * std::numbers::ln2_v<float>;
}

class QueryTile {
 public:
  __device__ explicit QueryTile(const Launch& launch) {
    const int slot = launch.last_slot - slot_in_launch();
    sequence = launch.packed ? find_sequence(launch, slot) : launch.slots_per_sequence.divide(slot);
    const int first_slot = launch.packed ? packed_slot(launch, sequence) : sequence * launch.slots_per_sequence.value();
    extent = sequence_extent(launch.args.sequences, sequence);
    first_pair = (slot - first_slot) * launch.tile_pairs;
    // Whether first_pair >= 0 and the sequence's row count is within `launch.rows`: an OR is negative if any term is.
    // extent.length is never negative, but testing it makes the compiler load it with the rest of `extent`, which saves
    // a round trip to memory.
    const bool served =
        (first_pair | extent.length | (extent.rows - launch.rows.least) | (launch.rows.most - extent.rows)) >= 0;
    pairs = served ? min(launch.tile_pairs, extent.rows * launch.group.value() - first_pair) : 0;
  }

  [[nodiscard]] __device__ RowAndHead locate(const Launch& launch, int pair) const {
    const int own_row = row(launch, pair);
    return {extent.first_row + own_row, (kv_head() - own_row) * launch.group.value() + first_pair + pair};
  }

  // The row whose mask the tile's `pair`-th query uses. Padding at the tile's end uses the last real query's mask.
  [[nodiscard]] __device__ int mask_row(const Launch& launch, int pair) const {
    return row(launch, min(pair, pairs - 1));
  }

  // The row of the tile's `pair`-th query, counted from its sequence's first row.
  [[nodiscard]] __device__ int row(const Launch& launch, int pair) const {
    return launch.group.divide(first_pair + pair);
  }

  int sequence;
  SequenceExtent extent;
  int first_pair;
  int pairs;  // (row, head) pairs in this tile; zero or negative if the block has no work

 private:
  // The slot (block index) of a sequence's first query tile when Launch::packed is set, that is, when sequences get
  // different numbers of tiles. The formula, pairs_before / tile_pairs + sequence, needs no prefix sum.
  // It leaves enough room because each earlier sequence adds at most one partly filled tile.
  static __device__ int packed_slot(const Launch& launch, int sequence) {
    const int pairs_before = launch.args.sequences.row_starts[sequence] * launch.group.value();
    return (pairs_before >> (__ffs(launch.tile_pairs) - 1)) + sequence;
  }

  static __device__ int find_sequence(const Launch& launch, int slot) {
    int low = 0;
    for (int high = launch.args.sequences.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (packed_slot(launch, middle) <= slot ? low : high) = middle;
    }
    return low;
  }
};

// The index in Launch::partials of the first key split's result for one of the block's (row, head) pairs.
__device__ __forceinline__ int partial_index(const Launch& launch, int pair) {
  const int tile = slot_in_launch() * launch.args.kv_heads + kv_head();
  return (tile * launch.partials.pairs + pair) * launch.splits;
}

// Where the block writes a (row, head) pair's output: its final place, or the workspace if the keys are split.
__device__ __forceinline__ uint16_t* destination(const Launch& launch, const QueryTile& tile, int pair) {
  if (launch.splits == 1) return output_row(launch.args, tile.locate(launch, pair));
  return launch.partials.outputs + (partial_index(launch, pair) + key_split()) * launch.partials.dims;
}

// `log_weight` is log2 of the pair's softmax denominator.
__device__ __forceinline__ void store_log_weight(const Launch& launch, const QueryTile& tile, int pair,
                                                 float log_weight) {
  if (launch.splits == 1) {
    store_log_sum_exp(launch.args, tile.locate(launch, pair), log_weight);
  } else {
    launch.partials.log_weights[partial_index(launch, pair) + key_split()] = log_weight;
  }
}

struct alignas(8) KeyRange {
  int begin;
  int end;
};

struct TileKeys {
  KeyRange any;  // covers every key that some query of the tile sees; keys outside it must not be read
  KeyRange all;  // keys that every query of the tile sees, which need no mask
};

// Finds the query tile's key ranges. Each warp computes them for itself, which saves a barrier before the first load.
__device__ __forceinline__ TileKeys survey_masks(const Launch& launch, const QueryTile& tile) {
  TileKeys keys{{INT_MAX, 0}, {0, INT_MAX}};
  if (launch.args.spans == nullptr) {
    // In a tree of drafts, a row's exact position depends on its ancestors, which are not loaded yet. Bounds suffice
    // here: the position is at least the root's, and at most what it would be if the drafts formed a chain.
    const bool tree = is_tree(launch.args, tile.extent);
    const RowMask first = window_mask(launch.args, tile.extent, tree ? 0 : tile.row(launch, 0));
    const RowMask last = window_mask(launch.args, tile.extent, tile.row(launch, tile.pairs - 1));
    keys = {{first.begin, last.end}, {last.begin, tree ? tile.extent.prefix() : first.end}};
  } else {
#pragma unroll 1
    for (int first = 0; first < tile.pairs; first += kWarpSize) {
      const int pair = first + static_cast<int>(threadIdx.x % kWarpSize);
      const RowMask mask = row_mask(launch.args, tile.extent, tile.mask_row(launch, pair));
      keys.any = {min(keys.any.begin, mask.begin), max(keys.any.end, mask.end)};
      keys.all = {max(keys.all.begin, mask.begin),
                  min(keys.all.end, mask.holes != 0 ? tile.extent.prefix() : mask.end)};
    }
  }
  return {{__reduce_min_sync(kAllLanes, keys.any.begin), __reduce_max_sync(kAllLanes, keys.any.end)},
          {__reduce_max_sync(kAllLanes, keys.all.begin), __reduce_min_sync(kAllLanes, keys.all.end)}};
}

// One iteration of the main loop: a key tile that belongs to the block's split.
struct Step {
  int first_key;
  uint32_t index;

  // The first key tile of this block's split that contains `key` or lies after it.
  static __device__ Step from(const Launch& launch, int key) {
    const int tile = key & -kKeyTile;
    const int rounds = launch.round_keys.divide(tile);
    const int run = rounds * launch.round_keys.value() + key_split() * launch.run_keys;
    return {tile < run + launch.run_keys ? max(tile, run) : run + launch.round_keys.value(), 0};
  }

  [[nodiscard]] __device__ Step next(const Launch& launch) const {
    const bool ends_run = ((first_key + kKeyTile) & (launch.run_keys - 1)) == 0;
    return {first_key + kKeyTile + (ends_run ? launch.round_keys.value() - launch.run_keys : 0), index + 1};
  }

  [[nodiscard]] __device__ Step ahead(const Launch& launch, int steps) const {
    const int runs = ((first_key & (launch.run_keys - 1)) + steps * kKeyTile) >> launch.run_shift;
    return {first_key + steps * kKeyTile + runs * (launch.round_keys.value() - launch.run_keys), index + steps};
  }
};

// For a block whose key split has no keys: gives that split the weight zero in the merge.
__device__ __forceinline__ void record_empty_split(const Launch& launch, const QueryTile& tile) {
  const auto pair = static_cast<int>(threadIdx.x);
  if (pair < tile.pairs) store_log_weight(launch, tile, pair, kMinusInfinity);
}

}  // namespace ampflash::cuda::flash
