// Combines the key splits' partial results. The order of the sums depends on the number of splits alone.
#include "kernels/cuda/attention/instructions.cuh"
#include "kernels/cuda/attention/work.cuh"

namespace ampflash::cuda::flash {
namespace {

// A warp merges 64 dimensions of one pair: 8 lanes cover them, and 4 such teams share the splits.
constexpr int kLaneDims = 8;
constexpr int kTeamLanes = 8;
constexpr int kTeams = kWarpSize / kTeamLanes;
constexpr int kWarpDims = kLaneDims * kTeamLanes;
constexpr int kThreads = 256;
constexpr int kSmallBatch = 4;
constexpr int kLargeBatch = 9;  // 132 SMs split the keys of 4 heads 33 ways

struct Merged {
  float reference = std::numeric_limits<float>::lowest();
  float weight = 0;
  float sums[kLaneDims] = {};
};

// Of two lanes `distance` apart, the lower takes the sum of their `first` and the upper that of their `second`.
__device__ float share_sums(float first, float second, int distance) {
  const bool upper = (threadIdx.x & distance) != 0;
  return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, distance);
}

// Adds the lane's next kBatch splits, from `first` on. All their loads are in flight together: the kernel is nothing
// but latency. An empty split's output was never written. With few splits, reading it anyway beats waiting to learn so.
template <bool kBf16, int kBatch>
__device__ void add_splits(const Launch& launch, int index, int first, int dim, Merged& merged) {
  const float* log_weight = launch.partials.log_weights + index + first;
  const uint16_t* output = launch.partials.outputs + (index + first) * launch.args.head_dim + dim;
  float log_weights[kBatch];
  uint4 outputs[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    log_weights[i] = first + i * kTeams < launch.splits ? __ldg(log_weight + i * kTeams) : kMinusInfinity;
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const bool wanted = kBatch == kSmallBatch ? first + i * kTeams < launch.splits : log_weights[i] != kMinusInfinity;
    if (wanted) outputs[i] = __ldg(reinterpret_cast<const uint4*>(output + i * kTeams * launch.args.head_dim));
  }
  float peak = merged.reference;
#pragma unroll
  for (const float value : log_weights) peak = fmaxf(peak, value);
  peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, kTeamLanes));
  peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2 * kTeamLanes));
  const float decay = fast_exp2(merged.reference - peak);
  merged.reference = peak;
  merged.weight *= decay;
#pragma unroll
  for (float& sum : merged.sums) sum *= decay;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (log_weights[i] == kMinusInfinity) continue;
    const float weight = fast_exp2(log_weights[i] - peak);
    const uint32_t words[] = {outputs[i].x, outputs[i].y, outputs[i].z, outputs[i].w};
    merged.weight += weight;
#pragma unroll
    for (int j = 0; j < kLaneDims; j += 2) {
      const float2 two = unpack_halves<kBf16>(words[j / 2]);
      merged.sums[j] += weight * two.x;
      merged.sums[j + 1] += weight * two.y;
    }
  }
}

template <bool kBf16, int kBatch>
__global__ void __launch_bounds__(kThreads, 2)
    merge_kernel(const __grid_constant__ Launch launch, const Divisor warps_per_pair) {
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  const auto warp = static_cast<int>((blockIdx.z * kThreads + threadIdx.x) / kWarpSize);
  const int team = lane / kTeamLanes;
  const int pair = warps_per_pair.divide(warp);
  // Lanes past the head's size repeat the work of its last one.
  const int dim =
      min(warps_per_pair.remainder(warp) * kWarpDims + lane % kTeamLanes * kLaneDims, launch.args.head_dim - kLaneDims);
  if (pair >= launch.partials.pairs) return;
  const QueryTile tile(launch);
  if (kBatch != kSmallBatch && pair >= tile.pairs) return;

  Merged merged;
  add_splits<kBf16, kBatch>(launch, partial_index(launch, pair), team, dim, merged);
  if constexpr (kBatch != kSmallBatch) {
    for (int first = kBatch * kTeams; first < launch.splits; first += kBatch * kTeams) {
      add_splits<kBf16, kBatch>(launch, partial_index(launch, pair), first + team, dim, merged);
    }
  }
  // Team t ends with the lane's dimensions 2 t and 2 t + 1.
  float weight = merged.weight + __shfl_xor_sync(kAllLanes, merged.weight, kTeamLanes);
  weight += __shfl_xor_sync(kAllLanes, weight, 2 * kTeamLanes);
  float four[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) four[j] = share_sums(merged.sums[j], merged.sums[j + 4], 2 * kTeamLanes);
  const float inverse = weight == 0 ? 0 : fast_inverse(weight);
  const uint32_t two = pack_halves<kBf16>(share_sums(four[0], four[2], kTeamLanes) * inverse,
                                          share_sums(four[1], four[3], kTeamLanes) * inverse);
  if (pair >= tile.pairs) return;
  const RowAndHead place = tile.locate(launch, pair);
  reinterpret_cast<uint32_t*>(output_row(launch.args, place) + dim)[team] = two;
  if (dim == 0 && lane == 0) store_log_sum_exp(launch.args, place, merged.reference + fast_log2(weight));
}

template <bool kBf16>
auto merge_kernel_for(int splits) {
  return splits <= kSmallBatch * kTeams ? merge_kernel<kBf16, kSmallBatch> : merge_kernel<kBf16, kLargeBatch>;
}

}  // namespace

void merge_splits(const Launch& launch, int slots, cudaStream_t stream) {
  const Divisor warps_per_pair(ceil_div(launch.args.head_dim, kWarpDims));
  const dim3 grid(launch.args.kv_heads, slots,
                  ceil_div(launch.partials.pairs * warps_per_pair.value() * kWarpSize, kThreads));
  const auto kernel = launch.args.type == HalfType::kBf16 ? merge_kernel_for<true>(launch.splits)
                                                          : merge_kernel_for<false>(launch.splits);
  kernel<<<grid, kThreads, 0, stream>>>(launch, warps_per_pair);
  check(cudaGetLastError(), "merging attention's key splits");
}

}  // namespace ampflash::cuda::flash
