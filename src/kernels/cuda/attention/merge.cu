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
constexpr int kWarps = 8;

struct Merged {
  float reference = std::numeric_limits<float>::lowest();
  float weight = 0;
  float sums[kLaneDims] = {};
};

__device__ float sum_over_teams(float x) {
  x += __shfl_xor_sync(kAllLanes, x, kTeamLanes);
  return x + __shfl_xor_sync(kAllLanes, x, 2 * kTeamLanes);
}

// Adds the lane's next kBatch splits, from `first` on. All their loads are in flight together: the kernel is nothing
// but latency. An empty split's output was never written, and is not read.
template <int kBatch>
__device__ void add_splits(const Launch& launch, int index, int first, int dim, Merged& merged) {
  float log_weights[kBatch];
  uint4 outputs[kBatch];
  float peak = merged.reference;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int split = first + i * kTeams;
    log_weights[i] = split < launch.splits ? launch.partials.log_weights[index + split] : kMinusInfinity;
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const uint16_t* output = launch.partials.outputs + (index + first + i * kTeams) * launch.args.head_dim + dim;
    const bool written = log_weights[i] != kMinusInfinity && dim < launch.args.head_dim;
    outputs[i] = written ? *reinterpret_cast<const uint4*>(output) : uint4{};
    peak = fmaxf(peak, log_weights[i]);
  }
  peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, kTeamLanes));
  peak = fmaxf(peak, __shfl_xor_sync(kAllLanes, peak, 2 * kTeamLanes));
  const float decay = fast_exp2(merged.reference - peak);
  merged.reference = peak;
  merged.weight *= decay;
#pragma unroll
  for (float& sum : merged.sums) sum *= decay;
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const float weight = fast_exp2(log_weights[i] - peak);
    const uint32_t words[] = {outputs[i].x, outputs[i].y, outputs[i].z, outputs[i].w};
    merged.weight += weight;
#pragma unroll
    for (int j = 0; j < kLaneDims; j += 2) {
      const float2 two = unpack_halves(launch.args.type, words[j / 2]);
      merged.sums[j] += weight * two.x;
      merged.sums[j + 1] += weight * two.y;
    }
  }
}

template <int kBatch>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    merge_kernel(const __grid_constant__ Launch launch, const Divisor warps_per_pair) {
  const auto lane = static_cast<int>(threadIdx.x % kWarpSize);
  const auto warp = static_cast<int>(blockIdx.y * kWarps + threadIdx.x / kWarpSize);
  const int pair = warps_per_pair.divide(warp);
  const int dim = warps_per_pair.remainder(warp) * kWarpDims + lane % kTeamLanes * kLaneDims;
  const QueryTile tile(launch);
  if (pair >= tile.pairs) return;

  Merged merged;
  for (int first = 0; first < launch.splits; first += kBatch * kTeams) {
    add_splits<kBatch>(launch, partial_index(launch, pair), first + lane / kTeamLanes, dim, merged);
  }
  const float weight = sum_over_teams(merged.weight);
  const float inverse = weight == 0 ? 0 : fast_inverse(weight);
  uint32_t words[kLaneDims / 2];
#pragma unroll
  for (int j = 0; j < kLaneDims; j += 2) {
    words[j / 2] = pack_halves(launch.args.type, sum_over_teams(merged.sums[j]) * inverse,
                               sum_over_teams(merged.sums[j + 1]) * inverse);
  }
  if (lane >= kTeamLanes || dim >= launch.args.head_dim) return;
  const RowAndHead place = tile.locate(launch, pair);
  *reinterpret_cast<uint4*>(output_row(launch.args, place) + dim) = {words[0], words[1], words[2], words[3]};
  if (dim == 0) store_log_sum_exp(launch.args, place, merged.reference + fast_log2(weight));
}

}  // namespace

void merge_splits(const Launch& launch, int slots, cudaStream_t stream) {
  const Divisor warps_per_pair(ceil_div(launch.args.head_dim, kWarpDims));
  const dim3 grid(slots, ceil_div(launch.partials.pairs * warps_per_pair.value(), kWarps), launch.args.kv_heads);
  const auto kernel = launch.splits <= 4 * kTeams ? merge_kernel<4> : merge_kernel<9>;
  kernel<<<grid, kWarps * kWarpSize, 0, stream>>>(launch, warps_per_pair);
  check(cudaGetLastError(), "merging attention's key splits");
}

}  // namespace ampflash::cuda::flash
