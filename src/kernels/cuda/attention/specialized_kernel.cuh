// Warp-specialized attention for Gemma's global layers (head size 512, PagedCache::compact_keys) on a quantized cache,
// with Q.K in int8. A block has 64 queries and two kinds of warps, which meet at one barrier for each tile of 32 keys:
//
//     4 score warps    16 queries each, all 512 dimensions    Q.K and the softmax of tile i + 1
//     8 value warps    all 64 queries, 64 dimensions each     P.V of tile i, and the copies of later tiles
//
// With this division, the tensor cores keep working during the softmax, no warps exchange partial scores, and each
// value is dequantized once. Only int8 queries are small enough for one warp to hold all their dimensions.
#pragma once

#include "kernels/cuda/attention/outputs.cuh"
#include "kernels/cuda/attention/pipeline.cuh"
#include "kernels/cuda/attention/scores.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/launch.cuh"

namespace ampflash::cuda::flash::specialized {

inline constexpr int kScoreWarps = 4;
inline constexpr int kWarpPairs = 16;  // how many queries a score warp has; a query is a (token, head) pair
inline constexpr Tiling kTiling{.head_dim = 512,
                                .slices = 8,
                                .row_tiles = kScoreWarps,
                                .stages = 4,
                                .compact_keys = true,
                                .score_warps = kScoreWarps};

// A score warp holds each query as four parts of 128 dimensions. As the template argument of `Queries`, this struct
// makes that class load only part `index`.
template <typename C>
struct QueryPart : C {
  static constexpr int kCount = 4;
  static constexpr int kSliceDims = C::kHeadDim / kCount;
  static constexpr int kRowTiles = 1;
  static constexpr int kOctets = 2;

  int warp;
  int index;

  [[nodiscard]] __device__ int slice() const { return index; }
  [[nodiscard]] __device__ int pair(int octet) const { return warp * kWarpPairs + octet * 8 + quad(); }
};

// What the score warps hand to the value warps for one key tile.
struct Handoff {
  uint4 weights[kScoreWarps][kKeyTile / 16][kWarpSize];  // the softmax weights, as mma fragments
  // For each query, the online softmax's rescaling factor for its output. After the last tile, 1 / the denominator.
  float factors[kScoreWarps * kWarpPairs];
  alignas(uint32_t) bool rescales[kScoreWarps];  // whether any of a score warp's factors differs from 1
};

template <typename C>
struct SharedStorage {
  KeyRing<C> keys;
  ValueRing<C> values;
  Handoff handoffs[2];  // the score warps write one while the value warps read the other
  PageRing pages[C::kWarps];
  // Kept in shared memory because the main loops have no registers to spare.
  float2 query_scales[kScoreWarps][8][QueryPart<C>::kCount];  // [warp][q][part]: int8 scales of queries q and q + 8
  RowMask masks[C::kPairs];
  QueryTile tile;
  KeyRange unmasked;
};

// This warp's index among the score warps, which come after the value warps in the block.
template <typename C>
__device__ __forceinline__ int score_warp() {
  return Seat<C>{}.warp - C::kWarps;
}

template <typename C>
class ScoreWarp {
 public:
  __device__ ScoreWarp(const Launch& launch, const QueryTile& tile, int warp, SharedStorage<C>& shared)
      : launch_(launch), warp_(warp), unrotated_(launch, tile, warp), rotated_(launch, {{}, warp, 0}, tile) {
    with_type(launch.args.type, [&](HalfType type) { rotated_.arrange(type, C::kHeadDim); });
#pragma unroll
    for (int part = 0; part < Part::kCount; ++part) {
      const PartQueries& queries = part == 0 ? rotated_ : unrotated_.parts[part - 1];
      if (quad_lane() == 0) shared.query_scales[warp][quad()][part] = {queries.int8_scale(0), queries.int8_scale(1)};
    }
  }

  __device__ void take_step(Step step, SharedStorage<C>& shared) {
    OctetScores scores[2] = {};
    const float2* query_scales = shared.query_scales[warp_][quad()];
    score_values(shared.values.tile_at(step), query_scales, scores);
    Sums key_sums = {};
    rotated_.add_scores(shared.keys.tile_at(step), key_sums);
    keep_order();
    const ValueScales<C> scales(shared.values.scales_at(step));
    const ValueScales<C> key_scales(shared.keys.scales_at(step));
    for_each_sum(key_sums, query_scales[0], [&](int octet, int key, float sum, float query_scale) {
      float& score = scores[octet].of[key];
      score = fmaf(__fmul_rn(sum, query_scale), key_scales.of[key], __fmul_rn(score, scales.of[key]));
    });

    const KeyRange unmasked = shared.unmasked;
    const bool masked = step.first_key < unmasked.begin || step.first_key + kKeyTile > unmasked.end;
    const float factor = launch_.score_factor;
    bool unusual = masked || launch_.cap_factor != 0;
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) unusual |= softmax_[octet].outgrown(scores[octet], factor, scales);
    float decays[2] = {1, 1};
    bool rescales = false;
    if (__any_sync(kAllLanes, static_cast<int>(unusual)) != 0) {
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        if (launch_.cap_factor != 0) apply_cap(scores[octet], launch_.cap_factor);
        if (masked)
          apply_mask(scores[octet], shared.masks[pair(octet)].visible(step.first_key, shared.tile.extent.prefix()));
        decays[octet] = softmax_[octet].follow(scores[octet], factor, scales);
      }
      rescales = __any_sync(kAllLanes, static_cast<int>(decays[0] != 1 || decays[1] != 1)) != 0;
    }
    Handoff& handoff = shared.handoffs[step.index % 2];
    if (quad_lane() == 0) handoff.factors[pair(0)] = decays[0], handoff.factors[pair(1)] = decays[1];
    if (lane() == 0) handoff.rescales[warp_] = rescales;
    const OctetWeights upper = softmax_[0].weigh(scores[0], factor, scales);
    const OctetWeights lower = softmax_[1].weigh(scores[1], factor, scales);
#pragma unroll
    for (int n = 0; n < kThreadKeys / 2; n += 2) {
      handoff.weights[warp_][n / 2][lane()] = {upper.halves[n], lower.halves[n], upper.halves[n + 1],
                                               lower.halves[n + 1]};
    }
  }

  __device__ void finish(const QueryTile& tile, Handoff& handoff) const {
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const auto [inverse, log_weight] = softmax_[octet].total();
      const int pair = Part{{}, score_warp<C>(), 0}.pair(octet);
      if (quad_lane() != 0) continue;
      handoff.factors[pair] = inverse;
      if (pair < tile.pairs) store_log_weight(launch_, tile, pair, log_weight);
    }
  }

 private:
  using Part = QueryPart<C>;

  using PartQueries = Queries<Part, Part>;
  using Sums = PartQueries::Sums;

  // Whether query parts 1 to 3 share one int8 scale, so that their Q.K sums can be added as integers. Sharing rounds
  // the query more coarsely, so it is done only with a 4-bit cache, whose own error is much larger.
  static constexpr bool kSharesScale = C::kPacked;

  // Calls `function` with `type` as a compile-time constant, so that its loops do not test the type for every number.
  template <typename Function>
  static __device__ void with_type(HalfType type, const Function& function) {
    type == HalfType::kBf16 ? function(HalfType::kBf16) : function(HalfType::kFp16);
  }

  // Parts 1 to 3 of the queries: the dimensions that RoPE does not rotate. They are quantized to int8 before part 0 is
  // loaded, since there are too few registers to hold all four parts as 16-bit values.
  struct UnrotatedParts {
    __device__ UnrotatedParts(const Launch& launch, const QueryTile& tile, int warp)
        : parts{{launch, {{}, warp, 1}, tile}, {launch, {{}, warp, 2}, tile}, {launch, {{}, warp, 3}, tile}} {
      with_type(launch.args.type, [&](HalfType type) {
#pragma unroll
        for (int octet = 0; octet < 2; ++octet) {
          const float peaks[] = {parts[0].peak(octet, type), parts[1].peak(octet, type), parts[2].peak(octet, type)};
          const float largest = fmaxf(fmaxf(peaks[0], peaks[1]), peaks[2]);
#pragma unroll
          for (int i = 0; i < 3; ++i) parts[i].keep_as_int8(octet, type, kSharesScale ? largest : peaks[i]);
        }
      });
      keep_order();
    }

    PartQueries parts[3];
  };

  [[nodiscard]] __device__ int pair(int octet) const { return Part{{}, warp_, 0}.pair(octet); }

  // Calls take(octet, key, sum, query scale) for each of the thread's Q.K sums. `octet` is 0 for the warp's first 8
  // queries and 1 for its last 8. `key` is an index into OctetScores::of.
  template <typename Take>
  static __device__ void for_each_sum(const Sums& sums, float2 query_scales, const Take& take) {
#pragma unroll
    for (int n = 0; n < kThreadKeys / 2; ++n) {
#pragma unroll
      for (int octet = 0; octet < 2; ++octet) {
        const float2 two = PartQueries::as_floats(sums, octet, n);
        const float scale = octet == 0 ? query_scales.x : query_scales.y;
        take(octet, 2 * n, two.x, scale), take(octet, 2 * n + 1, two.y, scale);
      }
    }
  }

  // Adds Q.K over the dimensions that RoPE does not rotate to `scores`. In those dimensions a key equals its value, so
  // the keys are read from the tile of values.
  __device__ void score_values(const ValueRing<C>::Tile& values, const float2* query_scales,
                               OctetScores (&scores)[2]) const {
    constexpr int kPartsAtOnce = kSharesScale ? 3 : 1;
#pragma unroll
    for (int first = 0; first < 3; first += kPartsAtOnce) {
      Sums sums = {};
#pragma unroll
      for (int i = first; i < first + kPartsAtOnce; ++i) unrotated_.parts[i].add_scores(values, sums);
      if (first == 1) keep_order();  // keeps the three parts' sums from all being in registers at once
      for_each_sum(sums, query_scales[1 + first], [&](int octet, int key, float sum, float scale) {
        scores[octet].of[key] = fmaf(sum, scale, scores[octet].of[key]);
      });
    }
  }

  const Launch& launch_;
  int warp_;
  UnrotatedParts unrotated_;
  PartQueries rotated_;
  OnlineSoftmax<C> softmax_[2];
};

// How many score warps have queries, rounded up to 1, 2 or 4. The value warps' loop is compiled for each count.
__device__ __forceinline__ int busy_score_warps(const QueryTile& tile) {
  return tile.pairs > 2 * kWarpPairs ? 4 : tile.pairs > kWarpPairs ? 2 : 1;
}

template <typename C>
__device__ __forceinline__ void run_score_warp(const Launch& launch, const QueryTile& tile, TileKeys keys, Step step,
                                               SharedStorage<C>& shared) {
  const int index = score_warp<C>();
  // A score warp must reach the same barriers as the value warps, even if it has no queries: one before the first key
  // tile, one after each tile, and one at the end.
  const auto walk = [&](const auto& take_step) {
    for (Pipeline<C>::sync_block(); step.first_key < keys.any.end; step = step.next(launch)) {
      take_step();
      Pipeline<C>::sync_block();
    }
  };
  if (index < uniform(busy_score_warps(tile))) {
    ScoreWarp<C> warp(launch, tile, index, shared);
    walk([&] { warp.take_step(step, shared); });
    warp.finish(shared.tile, shared.handoffs[step.index % 2]);
  } else {
    if (lane() == 0) shared.handoffs[0].rescales[index] = shared.handoffs[1].rescales[index] = false;
    walk([] {});
  }
  Pipeline<C>::sync_block();
}

// The value warps' main loop. kTiles is the result of busy_score_warps().
template <typename C, int kTiles>
__device__ __forceinline__ void accumulate_values(const Launch& launch, Seat<C> seat, Pipeline<C>& pipeline,
                                                  SharedStorage<C>& shared) {
  Outputs<C> outputs(seat);
  pipeline.walk(shared.tile, [&] {
    pipeline.before_step();
    const Step step = pipeline.step();
    const Handoff& handoff = shared.handoffs[step.index % 2];
    const uint32_t weights = shared_address(&handoff.weights[0][0][lane()]);
    const auto& values = shared.values.tile_at(step);
    if constexpr (C::kFp16Sums) {
      outputs.template add_from_shared<kTiles>(weights, values, handoff.factors);
    } else {
      if (*reinterpret_cast<const uint32_t*>(handoff.rescales) != 0) {
#pragma unroll
        for (int octet = 0; octet < 2 * kTiles; ++octet) outputs.decay(octet, handoff.factors[8 * octet + quad()]);
      }
      outputs.template add_from_shared<kTiles>(weights, values);
    }
    pipeline.advance();
  });
  const QueryTile tile = shared.tile;
  const Handoff& last = shared.handoffs[pipeline.step().index % 2];
#pragma unroll
  for (int octet = 0; octet < 2 * kTiles; ++octet) {
    const int pair = 8 * octet + quad();
    outputs.store(launch, tile, pair, octet, last.factors[pair]);
  }
}

template <typename C>
__device__ __forceinline__ void run_value_warp(const Launch& launch, const QueryTile& tile, TileKeys keys, Step first,
                                               SharedStorage<C>& shared) {
  const Seat<C> seat;
  Pipeline<C> pipeline(launch, seat, {launch, seat, keys.any}, shared.keys, shared.values, shared.pages[seat.warp],
                       tile.sequence, first);
  pipeline.fill();
  const auto pair = static_cast<int>(threadIdx.x);
  if (pair < C::kPairs) shared.masks[pair] = row_mask(launch.args, tile.extent, tile.mask_row(launch, pair));
  if (pair == 0) shared.tile = tile, shared.unmasked = keys.all;
  pipeline.before_first_step();
  switch (uniform(busy_score_warps(tile))) {
    case 1:
      return accumulate_values<C, 1>(launch, seat, pipeline, shared);
    case 2:
      return accumulate_values<C, 2>(launch, seat, pipeline, shared);
    default:
      return accumulate_values<C, kScoreWarps>(launch, seat, pipeline, shared);
  }
}

template <typename C>
__global__ void __launch_bounds__(C::kBlockThreads, 1) attention_kernel(const __grid_constant__ Launch launch) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory has no initialiser
  extern __shared__ __align__(kLineBytes) std::byte attention_memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(attention_memory);
  const QueryTile tile(launch);
  if (tile.pairs <= 0) return;
  const TileKeys keys = survey_masks(launch, tile);
  const Step first = Step::from(launch, keys.any.begin);
  if (launch.splits > 1 && first.first_key >= keys.any.end) {
    record_empty_split(launch, tile);
  } else if (Seat<C>{}.warp < C::kWarps) {
    run_value_warp(launch, tile, keys, first, shared);
  } else {
    run_score_warp(launch, tile, keys, first, shared);
  }
}

template <Element kCached, bool kFp16Sums>
Kernel kernel_for() {
  using C = Config<kTiling, kCached, AttentionShortcuts{.fp16_value_sums = kFp16Sums, .int8_scores = true}>;
  const auto start = [](const Launch& launch, dim3 blocks, const Queue& queue) {
    cuda::launch<sizeof(SharedStorage<C>)>(attention_kernel<C>, blocks, C::kBlockThreads, queue, launch);
  };
  return {start, C::kPairs, C::kResidentBlocks, false};
}

}  // namespace ampflash::cuda::flash::specialized
