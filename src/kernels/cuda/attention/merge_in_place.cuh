// A tile's splits merge their own results, which saves a short call its second launch. They wait for each other, so the
// launch must be cooperative.
#pragma once

#include "kernels/cuda/attention/config.cuh"
#include "kernels/cuda/attention/instructions.cuh"
#include "kernels/cuda/attention/work.cuh"

namespace ampflash::cuda::flash {

// The workspace may hold anything, but not this word: whoever reads it clears it.
inline constexpr uint64_t kArrived = 0xd6e8feb86659fd93;

__device__ inline void meet_other_splits(const Launch& launch) {
  const int tile = slot_in_launch() * launch.args.kv_heads + kv_head();
  const auto word = [&](int receiver, int sender) {
    return launch.arrivals + ((tile * kMergedInPlace + receiver) * kMergedInPlace + sender);
  };
  __syncthreads();
  if (const auto other = static_cast<int>(threadIdx.x); other < launch.splits) {
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(word(other, key_split())), "l"(kArrived) : "memory");
    for (uint64_t seen = 0; seen != kArrived;) {
      asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(word(key_split(), other)) : "memory");
    }
    *word(key_split(), other) = 0;
  }
  __syncthreads();
}

// A warp takes a pair, and a lane 8 of its dimensions. An empty split's output was never written.
__device__ __forceinline__ void merge_pair(const Launch& launch, HalfType type, int pair, RowAndHead place) {
  const Partials& partials = launch.partials;
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  const int index = partial_index(launch, pair);
  const float log_weight = lane < launch.splits ? partials.log_weights[index + lane] : kMinusInfinity;
  uint4 outputs[kMergedInPlace];
#pragma unroll
  for (int split = 0; split < kMergedInPlace; ++split) {
    const int row = index + min(split, launch.splits - 1);
    outputs[split] =
        load_now(partials.outputs + static_cast<uint32_t>(row * partials.dims + min(8 * lane, partials.dims - 8)));
  }
  const float peak = warp_max(fmaxf(log_weight, std::numeric_limits<float>::lowest()));
  const float own_weight = fast_exp2(log_weight - peak);
  float total = 0;
  float2 sums[4] = {};
#pragma unroll
  for (int split = 0; split < kMergedInPlace; ++split) {
    const float weight = __shfl_sync(kAllLanes, own_weight, split);
    const uint32_t words[] = {outputs[split].x, outputs[split].y, outputs[split].z, outputs[split].w};
    total += weight;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 two = unpack_halves(type, weight != 0 ? words[i] : 0);
      sums[i].x += weight * two.x, sums[i].y += weight * two.y;
    }
  }
  const float inverse = total == 0 ? 0 : fast_inverse(total);
  uint16_t* row = output_row(launch.args, place);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int dim = lane / 4 * Partials::kGroupDims + Partials::dim_in_group(launch.args.cache.codec, lane % 4, i);
    if (dim < launch.args.head_dim) store_as(row + dim, pack_halves(type, sums[i].x * inverse, sums[i].y * inverse));
  }
  if (lane == 0) store_log_sum_exp(launch.args, place, peak + fast_log2(total));
}

template <typename C>
__device__ __forceinline__ void merge_in_place(const Launch& launch, const QueryTile& tile) {
  static_assert(C::kHeadDim <= 8 * kWarpSize);
  const HalfType type = C::kScaled                      ? launch.args.type
                        : C::kElement == Element::kBf16 ? HalfType::kBf16
                                                        : HalfType::kFp16;
  meet_other_splits(launch);
  const int first = static_cast<int>(threadIdx.x / kWarpSize) * launch.splits + key_split();
#pragma unroll 1
  for (int pair = first; pair < tile.pairs; pair += C::kWarps * launch.splits)
    merge_pair(launch, type, pair, tile.locate(launch, pair));
}

}  // namespace ampflash::cuda::flash
