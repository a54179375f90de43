// The paged FlashAttention kernel. A block takes one query tile and one split of its keys; config.cuh shows how its
// warps divide that work.
#pragma once

#include "kernels/cuda/attention/masks.cuh"
#include "kernels/cuda/attention/merge_in_place.cuh"
#include "kernels/cuda/attention/outputs.cuh"
#include "kernels/cuda/attention/pipeline.cuh"
#include "kernels/cuda/attention/scores.cuh"
#include "kernels/cuda/attention/softmax.cuh"
#include "kernels/cuda/launch.cuh"

namespace ampflash::cuda::flash {

template <typename C>
struct SharedStorage {
  KeyRing<C> keys;
  ValueRing<C> values;
  Exchange<C>::Boxes boxes;
  PageRing pages[C::kWarps];
  Masks<C>::Shared masks;
  // These two are kept in shared memory because the main loop has no registers to spare.
  QueryTile tile;
  KeyRange unmasked;
};

// A warp's state, and its three phases for each key tile: Q.K, the online softmax and P.V.
template <typename C>
class WarpAttention {
 public:
  __device__ WarpAttention(const Launch& launch, Seat<C> seat, const Queries<C>& queries, const Masks<C>& masks,
                           Pipeline<C>& pipeline, SharedStorage<C>& shared)
      : launch_(launch),
        seat_(seat),
        queries_(queries),
        masks_(masks),
        pipeline_(pipeline),
        shared_(shared),
        exchange_(seat, shared.boxes),
        outputs_(seat) {}

  __device__ void take_step() {
    OctetScores scores[C::kOwnedOctets];
    if (C::kCompactKeys && seat_.slice() != 0) {
      score(shared_.values, scores);
    } else {
      score(shared_.keys, scores);
    }
    pipeline_.before_softmax();

    OctetWeights weights[C::kOctets];
    float decays[C::kOwnedOctets];
    const bool decayed = weigh(scores, weights, decays);
    // Compute the value tile's address before the barrier, so that P.V's first loads can start right after it.
    const uint32_t values = pinned(outputs_.address_in(shared_.values.tile_at(pipeline_.step())));
    const bool any_decayed = pipeline_.before_values(decayed);
    if constexpr (!C::kFp16Sums) exchange_.receive_weights(0, weights);
    outputs_.read_ahead(values);
    if (any_decayed) {
#pragma unroll
      for (int octet = 0; octet < C::kOctets; ++octet) {
        outputs_.decay(octet, octet < C::kOwnedOctets ? decays[octet] : exchange_.receive_factor(octet));
      }
    }
    if constexpr (C::kFp16Sums) exchange_.receive_weights(0, weights);
    exchange_.receive_weights(1, weights);
    outputs_.add(weights, values);
    pipeline_.advance();
  }

  __device__ void finish() {
    const QueryTile tile = shared_.tile;
    const Seat<C> seat;
    float inverses[C::kOctets];
#pragma unroll
    for (int octet = 0; octet < C::kOwnedOctets; ++octet) {
      const auto [inverse, log_weight] = softmax_[octet].total();
      inverses[octet] = inverse;
      exchange_.send_factor(octet, inverse);
      const int pair = seat.pair(octet);
      if (pair < tile.pairs && quad_lane() == 0) store_log_weight(launch_, tile, pair, log_weight);
    }
    pipeline_.sync_row_group();
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
      if (octet >= C::kOwnedOctets) inverses[octet] = exchange_.receive_factor(octet);
      outputs_.store(launch_, tile, seat.pair(octet), octet, inverses[octet]);
    }
  }

 private:
  // The Q.K phase. A quantized cache's scales are applied before the warps' partial scores are added, because they can
  // differ by warp: with compact keys, slice 0 reads the key tile and its scales, while the other slices read the value
  // tile and its scales.
  template <typename Ring>
  __device__ void score(const Ring& ring, OctetScores (&scores)[C::kOwnedOctets]) const {
    const Step step = pipeline_.step();
    queries_.score(ring.tile_at(step), [&](int octet, int n, float2 two) {
      if constexpr (C::kInt8Scores) two = {two.x * queries_.int8_scale(octet), two.y * queries_.int8_scale(octet)};
      if constexpr (C::kScaled) {
        const float2 scale = reinterpret_cast<const float2*>(ring.scales_at(step) + 8 * n)[quad_lane()];
        two = {two.x * scale.x, two.y * scale.y};
      }
      exchange_.send_scores(octet, n, two, scores);
    });
  }

  __device__ void cap_and_mask(OctetScores (&scores)[C::kOwnedOctets], bool masked) const {
#pragma unroll
    for (int octet = 0; octet < C::kOwnedOctets; ++octet) {
      if (launch_.cap_factor != 0) apply_cap(scores[octet], launch_.cap_factor);
      if (masked) {
        const RowMask mask = masks_.of(octet);
        apply_mask(scores[octet], mask.visible(pipeline_.step().first_key, shared_.tile.extent.prefix()));
      }
    }
  }

  // The softmax phase: turns scores into weights and sends them to the warps that share these queries. Returns whether
  // any of this warp's queries must rescale its output. The tensor cores are idle meanwhile, so the common case is kept
  // short: a tile with no mask, soft cap or new maximum takes one branch and no shuffle.
  __device__ bool weigh(OctetScores (&scores)[C::kOwnedOctets], OctetWeights (&weights)[C::kOctets],
                        float (&decays)[C::kOwnedOctets]) {
    const Step step = pipeline_.step();
    const KeyRange unmasked = shared_.unmasked;
    const bool masked = step.first_key < unmasked.begin || step.first_key + kKeyTile > unmasked.end;
    const ValueScales<C> scales(shared_.values.scales_at(step));
    const float factor = launch_.score_factor;
    bool unusual = masked || launch_.cap_factor != 0;
#pragma unroll
    for (int octet = 0; octet < C::kOwnedOctets; ++octet) {
      exchange_.add_received_scores(octet, scores[octet]);
      unusual |= softmax_[octet].outgrown(scores[octet], factor, scales);
      decays[octet] = 1;
    }
    pipeline_.after_receiving_scores();
    bool decayed = false;
    if (__any_sync(kAllLanes, static_cast<int>(unusual)) != 0) {
      cap_and_mask(scores, masked);
#pragma unroll
      for (int octet = 0; octet < C::kOwnedOctets; ++octet) {
        decays[octet] = softmax_[octet].follow(scores[octet], factor, scales);
        decayed |= __any_sync(kAllLanes, static_cast<int>(decays[octet] != 1)) != 0;
      }
    }
#pragma unroll
    for (int octet = 0; octet < C::kOwnedOctets; ++octet)
      weights[octet] = softmax_[octet].weigh(scores[octet], factor, scales);
    // The weights sent below reuse the shared memory of the received scores, so all lanes must have read those first.
    if constexpr (C::kSlices > 1) __syncwarp();
#pragma unroll
    for (int octet = 0; octet < C::kOwnedOctets; ++octet) exchange_.send_factor(octet, decays[octet]);
    exchange_.send_weights(weights);
    return decayed;
  }

  const Launch& launch_;
  Seat<C> seat_;
  const Queries<C>& queries_;
  const Masks<C>& masks_;
  Pipeline<C>& pipeline_;
  SharedStorage<C>& shared_;
  Exchange<C> exchange_;
  OnlineSoftmax<C> softmax_[C::kOwnedOctets];
  Outputs<C> outputs_;
};

template <typename C>
__device__ __forceinline__ void attend_split(const Launch& launch, const QueryTile& tile) {
  // NOLINTNEXTLINE(bugprone-dynamic-static-initializers): shared memory has no initialiser
  extern __shared__ __align__(kLineBytes) std::byte attention_memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(attention_memory);
  const TileKeys keys = survey_masks(launch, tile);
  const Step first_step = Step::from(launch, keys.any.begin);
  // Keep this test inline: inside a helper function, it made ptxas spill in the main loop on sm_90, which cost 6%.
  if (launch.splits > 1 && first_step.first_key >= keys.any.end) {
    record_empty_split(launch, tile);
    return;
  }

  // An SM completes loads in order. So the small loads (page numbers, masks, queries) are issued before the large key
  // tiles, and their results are used only after the key copies have started.
  const Seat<C> seat;
  Pipeline<C> pipeline(launch, seat, {launch, seat, keys.any}, shared.keys, shared.values, shared.pages[seat.warp],
                       tile.sequence, first_step);
  Masks<C> masks(launch, seat, tile, shared.masks);
  Queries<C> queries(launch, seat, tile);
  __syncwarp();  // stops the compiler from moving the query loads after the copies in fill()
  pipeline.fill();
  masks.work_out(launch, tile);
  if (threadIdx.x == 0) shared.tile = tile, shared.unmasked = keys.all;
  pipeline.before_first_step();
  if (seat.row_group() * C::kGroupPairs >= uniform(tile.pairs)) {
    pipeline.walk(shared.tile, [&] { pipeline.only_load(); });
    return;
  }

  queries.arrange(launch.args.type, launch.args.head_dim);
  WarpAttention<C> warp(launch, seat, queries, masks, pipeline, shared);
  pipeline.walk(shared.tile, [&] { warp.take_step(); });
  warp.finish();
}

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kResidentBlocks)
    attention_kernel(const __grid_constant__ Launch launch) {
  const QueryTile tile(launch);
  if (tile.pairs <= 0) return;
  attend_split<C>(launch, tile);
  if constexpr (C::kCanMerge) {
    if (launch.arrivals != nullptr) merge_in_place<C>(launch, tile);
  }
}

template <typename C>
void start_attention(const Launch& launch, dim3 blocks, const Queue& queue) {
  cuda::launch<sizeof(SharedStorage<C>)>(attention_kernel<C>, blocks, C::kThreads, queue, launch);
}

template <Tiling kTiling, Element kCached, AttentionShortcuts kShortcuts = AttentionShortcuts{}>
Kernel kernel_for() {
  using C = Config<kTiling, kCached, kShortcuts>;
  constexpr int kBlockOverhead = 1024;
  static_assert(C::kResidentBlocks <= (kMaxSharedBytes + kBlockOverhead) / (sizeof(SharedStorage<C>) + kBlockOverhead),
                "the launch plan counts on this many blocks in an SM");
  static_assert(std::has_single_bit<unsigned>(C::kPairs));
  return {start_attention<C>, C::kPairs, C::kResidentBlocks, C::kCanMerge};
}

}  // namespace ampflash::cuda::flash
