// Paged attention for one query tile and one split of its keys. config.cuh draws the block.
#pragma once

#include "kernels/cuda/attention/outputs.cuh"
#include "kernels/cuda/attention/scores.cuh"
#include "kernels/cuda/attention/softmax.cuh"

namespace ampflash::cuda::flash {

template <typename C>
struct SharedStorage {
  KeyRing<C> keys;
  ValueRing<C> values;
  Exchange<C> exchange;
  RowMask masks[C::kPairs];
  // Needed rarely or late, and the loop has no registers to spare.
  QueryTile tile;
  TileKeys seen;
};

// A warp's registers, and the three phases that it goes through for each key tile.
template <typename C>
class WarpAttention {
 public:
  __device__ WarpAttention(const Launch& launch, const QueryTile& tile, SharedStorage<C>& shared)
      : launch_(launch), shared_(shared), queries_(launch, tile) {}

  __device__ void score(Step step, OctetScores (&scores)[C::kOwnedOctets]) const {
    if (C::kCompactKeys && Seat<C>::slice() != 0) {
      score_against(shared_.values, step, scores);
    } else {
      score_against(shared_.keys, step, scores);
    }
  }

  __device__ void weigh(Step step, OctetScores (&scores)[C::kOwnedOctets], OctetWeights (&weights)[C::kOctets]) {
    const KeyRange unmasked = shared_.seen.all;
#pragma unroll
    for (int octet = 0; octet < C::kOwnedOctets; ++octet) shared_.exchange.add_received_scores(octet, scores[octet]);
    if (launch_.cap_factor != 0) {
#pragma unroll
      for (OctetScores& octet : scores) apply_cap(octet, launch_.cap_factor);
    }
    if (step.first_key < unmasked.begin || step.first_key + kKeyTile > unmasked.end) {
      const int prefix = shared_.tile.extent.prefix();
#pragma unroll
      for (int octet = 0; octet < C::kOwnedOctets; ++octet) {
        apply_mask(scores[octet], shared_.masks[Seat<C>::pair(octet)].visible(step.first_key, prefix));
      }
    }
#pragma unroll
    for (int octet = 0; octet < C::kOwnedOctets; ++octet) {
      weights[octet] = softmax_[octet].update(scores[octet], launch_.score_factor, shared_.values.scales_at(step));
    }
    if constexpr (C::kSlices > 1) __syncwarp();  // the answers overwrite what other lanes have just read
#pragma unroll
    for (int octet = 0; octet < C::kOwnedOctets; ++octet) shared_.exchange.send_weights(octet, weights[octet]);
  }

  __device__ void accumulate(Step step, OctetWeights (&weights)[C::kOctets]) {
#pragma unroll
    for (int octet = C::kOwnedOctets; octet < C::kOctets; ++octet) {
      weights[octet] = shared_.exchange.receive_weights(octet);
    }
    outputs_.add(weights, shared_.values.tile_at(step));
  }

  __device__ void finish() {
    const QueryTile tile = shared_.tile;
    float inverses[C::kOctets];
    Pipeline<C>::sync_row_group();
#pragma unroll
    for (int octet = 0; octet < C::kOwnedOctets; ++octet) {
      const auto [inverse, log_weight] = softmax_[octet].total();
      inverses[octet] = inverse;
      shared_.exchange.send_factor(octet, inverse);
      const int pair = Seat<C>::pair(octet);
      if (pair < tile.pairs && Seat<C>::quad_lane() == 0) store_log_weight(tile, pair, log_weight);
    }
    Pipeline<C>::sync_row_group();
#pragma unroll
    for (int octet = 0; octet < C::kOctets; ++octet) {
      if (octet >= C::kOwnedOctets) inverses[octet] = shared_.exchange.receive_factor(octet);
      const int pair = Seat<C>::pair(octet);
      outputs_.store(octet, inverses[octet], launch_.args.type, destination(tile, pair),
                     pair < tile.pairs ? launch_.args.head_dim : 0);
    }
  }

 private:
  template <typename Ring>
  __device__ void score_against(const Ring& ring, Step step, OctetScores (&scores)[C::kOwnedOctets]) const {
    queries_.score(ring.tile_at(step), ring.scales_at(step), shared_.exchange, scores);
  }

  __device__ uint16_t* destination(const QueryTile& tile, int pair) const {
    if (gridDim.y == 1) return output_row(launch_.args, tile.locate(launch_, pair));
    return launch_.partials.outputs + (partial_index(launch_, pair) + blockIdx.y) * launch_.args.head_dim;
  }

  __device__ void store_log_weight(const QueryTile& tile, int pair, float log_weight) const {
    if (gridDim.y == 1) {
      store_log_sum_exp(launch_.args, tile.locate(launch_, pair), log_weight);
    } else {
      launch_.partials.log_weights[partial_index(launch_, pair) + blockIdx.y] = log_weight;
    }
  }

  const Launch& launch_;
  SharedStorage<C>& shared_;
  Queries<C> queries_;
  Softmax<C> softmax_[C::kOwnedOctets];
  Outputs<C> outputs_;
};

template <typename C>
__global__ void __launch_bounds__(C::kThreads, C::kResidentBlocks)
    attention_kernel(const __grid_constant__ Launch launch) {
  extern __shared__ __align__(kLineBytes) std::byte attention_memory[];
  auto& shared = *reinterpret_cast<SharedStorage<C>*>(attention_memory);
  const QueryTile tile(launch);
  if (tile.pairs <= 0) return;
  const TileKeys keys = survey_masks(launch, tile, shared.masks);
  const Step first_step = Step::from(launch, keys.any.begin);
  if (gridDim.y > 1 && first_step.first_key >= keys.any.end) {
    static_assert(C::kPairs <= C::kThreads);
    const auto pair = static_cast<int>(threadIdx.x);
    if (pair < tile.pairs) launch.partials.log_weights[partial_index(launch, pair) + blockIdx.y] = kMinusInfinity;
    return;
  }

  Pipeline<C> pipeline(launch, {launch, tile.sequence, keys.any}, shared.keys, shared.values, first_step);
  if (threadIdx.x == 0) shared.tile = tile, shared.seen = keys;
  __syncthreads();
  if (Seat<C>::row_group() * C::kGroupPairs >= tile.pairs) {
    // A row group without pairs only helps to load.
    for (Step step = first_step; step.first_key < keys.any.end; step = step.next(launch)) {
      pipeline.before_scores(step);
      pipeline.after_scores(step);
      pipeline.before_values();
    }
    pipeline.drain();
    return;
  }
  WarpAttention<C> warp(launch, tile, shared);
  for (Step step = first_step; step.first_key < keys.any.end; step = step.next(launch)) {
    OctetScores scores[C::kOwnedOctets];
    OctetWeights weights[C::kOctets];
    pipeline.before_scores(step);
    warp.score(step, scores);
    pipeline.after_scores(step);
    warp.weigh(step, scores, weights);
    pipeline.before_values();
    warp.accumulate(step, weights);
  }
  pipeline.drain();
  warp.finish();
}

template <Tiling kTiling, Element kCached, AttentionShortcuts kShortcuts = AttentionShortcuts{}>
Kernel kernel_for() {
  using C = Config<kTiling, kCached, kShortcuts>;
  constexpr int kSharedBytes = sizeof(SharedStorage<C>);
  constexpr int kBlockOverhead = 1024;
  static_assert(C::kResidentBlocks * (kSharedBytes + kBlockOverhead) <= kMaxSharedBytes + kBlockOverhead);
  static_assert(std::has_single_bit<unsigned>(C::kPairs));
  return {reinterpret_cast<const void*>(&attention_kernel<C>), C::kThreads, kSharedBytes, C::kPairs,
          C::kResidentBlocks};
}

}  // namespace ampflash::cuda::flash
