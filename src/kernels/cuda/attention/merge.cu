// Combines the key splits' partial results. The order of the sums depends on the number of splits alone.
#include "kernels/cuda/attention/instructions.cuh"
#include "kernels/cuda/attention/work.cuh"
#include "kernels/cuda/launch.cuh"

namespace ampflash::cuda::flash {
namespace {

// A warp merges 64 dimensions of one pair: 8 lanes cover them, and 4 such teams share the splits.
constexpr int kLaneDims = 8;
constexpr int kTeamLanes = 8;
constexpr int kTeams = kWarpSize / kTeamLanes;
constexpr int kWarpDims = kLaneDims * kTeamLanes;
constexpr int kThreads = 256;
constexpr int kFullBatch = kMergedAtOnce / kTeams;
static_assert(kMergedAtOnce == kWarpSize, "each lane weighs one split");

// Of two lanes `distance` apart, the lower takes the sum of their `first` and the upper that of their `second`.
__device__ float share_sums(float first, float second, int distance) {
  const bool upper = (threadIdx.x & distance) != 0;
  return (upper ? second : first) + __shfl_xor_sync(kAllLanes, upper ? first : second, distance);
}

// One lane's part, with kBatch splits for each team at a time. The kernel is nothing but latency, so all their loads
// are in flight together. An empty split's output was never written; with few splits, reading it anyway beats waiting
// to learn so.
template <bool kBf16, int kBatch>
class Merger {
 public:
  // Only starts the loads.
  __device__ Merger(const Launch& launch, int pair, int dim)
      : launch_(launch), index_(partial_index(launch, pair)), dim_(dim), log_weight_(load_log_weight(0)) {
    if constexpr (kReadsAll) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) outputs_[i] = load_output(min(team() + i * kTeams, launch.splits - 1));
    }
  }

  __device__ void add_all() {
    add_batch(0);
    if constexpr (!kReadsAll) {
      for (int first = kMergedAtOnce; first < launch_.splits; first += kMergedAtOnce) {
        log_weight_ = load_log_weight(first);
        add_batch(first);
      }
    }
  }

  // Team t ends with the lane's word t.
  __device__ void store(RowAndHead place) const {
    float weight = weight_ + __shfl_xor_sync(kAllLanes, weight_, kTeamLanes);
    weight += __shfl_xor_sync(kAllLanes, weight, 2 * kTeamLanes);
    float four[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) four[j] = share_sums(sums_[j], sums_[j + 4], 2 * kTeamLanes);
    const float inverse = weight == 0 ? 0 : fast_inverse(weight);
    const uint32_t word = pack_halves<kBf16>(share_sums(four[0], four[2], kTeamLanes) * inverse,
                                             share_sums(four[1], four[3], kTeamLanes) * inverse);
    const AttentionArgs& args = launch_.args;
    const int in_group = dim_ & (Partials::kGroupDims - 1);
    const int dim = dim_ - in_group + Partials::dim_in_group(args.cache.codec, in_group / kLaneDims, team());
    if (dim < args.head_dim) *reinterpret_cast<uint32_t*>(output_row(args, place) + dim) = word;
    if (dim == 0) store_log_sum_exp(args, place, reference_ + fast_log2(weight));
  }

 private:
  static constexpr bool kReadsAll = kBatch < kFullBatch;

  static __device__ int team() { return static_cast<int>(threadIdx.x % kWarpSize / kTeamLanes); }

  [[nodiscard]] __device__ float load_log_weight(int first) const {
    const int split = first + static_cast<int>(threadIdx.x % kWarpSize);
    return split < launch_.splits ? launch_.partials.log_weights[index_ + split] : kMinusInfinity;
  }

  [[nodiscard]] __device__ uint4 load_output(int split) const {
    return load_now(launch_.partials.outputs + static_cast<uint32_t>((index_ + split) * launch_.partials.dims + dim_));
  }

  __device__ void add_batch(int first) {
    const float peak = warp_max(fmaxf(log_weight_, reference_));
    const float lane_weight = fast_exp2(log_weight_ - peak);
    if (first > 0) {
      const float decay = fast_exp2(reference_ - peak);
      weight_ *= decay;
#pragma unroll
      for (float& sum : sums_) sum *= decay;
    }
    reference_ = peak;
    const uint32_t weighty = __ballot_sync(kAllLanes, static_cast<int>(lane_weight != 0)) >> team();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if ((weighty >> i * kTeams & 1) == 0) {
        outputs_[i] = {};
      } else if constexpr (!kReadsAll) {
        outputs_[i] = load_output(first + team() + i * kTeams);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) add(__shfl_sync(kAllLanes, lane_weight, team() + i * kTeams), outputs_[i]);
  }

  __device__ void add(float weight, uint4 output) {
    const uint32_t words[] = {output.x, output.y, output.z, output.w};
    weight_ += weight;
#pragma unroll
    for (int j = 0; j < kLaneDims; j += 2) {
      const float2 two = unpack_halves<kBf16>(words[j / 2]);
      sums_[j] += weight * two.x;
      sums_[j + 1] += weight * two.y;
    }
  }

  const Launch& launch_;
  int index_;
  int dim_;
  float log_weight_;  // of the lane's split in the batch
  uint4 outputs_[kBatch];
  float reference_ = std::numeric_limits<float>::lowest();
  float weight_ = 0;
  float sums_[kLaneDims] = {};
};

template <bool kBf16, int kBatch>
__global__ void __launch_bounds__(kThreads, 4)
    merge_kernel(const __grid_constant__ Launch launch, const Divisor warps_per_pair) {
  const auto warp = static_cast<int>((blockIdx.z * kThreads + threadIdx.x) / kWarpSize);
  const int pair = warps_per_pair.divide(warp);
  const int dim = warps_per_pair.remainder(warp) * kWarpDims + static_cast<int>(threadIdx.x % kTeamLanes) * kLaneDims;
  // Warps past the last pair and lanes past the head's size repeat others' loads, so that no branch comes before them.
  Merger<kBf16, kBatch> merger(launch, min(pair, launch.partials.pairs - 1),
                               min(dim, launch.partials.dims - kLaneDims));
  __syncwarp();  // keeps the loads ahead of those for the tile
  const QueryTile tile(launch);
  if (pair >= tile.pairs) return;
  merger.add_all();
  merger.store(tile.locate(launch, pair));
}

template <bool kBf16>
auto merge_kernel_for(int splits) {
  if (splits <= 2 * kTeams) return merge_kernel<kBf16, 2>;
  if (splits <= 3 * kTeams) return merge_kernel<kBf16, 3>;
  if (splits <= 4 * kTeams) return merge_kernel<kBf16, 4>;
  return merge_kernel<kBf16, kFullBatch>;
}

}  // namespace

void merge_splits(const Launch& launch, int slots, const Queue& queue) {
  const Divisor warps_per_pair(ceil_div(launch.args.head_dim, kWarpDims));
  const dim3 grid(launch.args.kv_heads, slots,
                  ceil_div(launch.partials.pairs * warps_per_pair.value() * kWarpSize, kThreads));
  const auto kernel = launch.args.type == HalfType::kBf16 ? merge_kernel_for<true>(launch.splits)
                                                          : merge_kernel_for<false>(launch.splits);
  cuda::launch(kernel, grid, kThreads, queue, launch, warps_per_pair);
}

}  // namespace ampflash::cuda::flash
