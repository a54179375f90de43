// The reduction step of flash-decoding: the attention over all keys is the mean of the splits' outputs, each weighted
// by its softmax denominator. The order of the additions depends only on the number of splits and on kTeams.
#pragma once

#include "kernels/cuda/attention/instructions.cuh"
#include "kernels/cuda/attention/work.cuh"
#include "kernels/cuda/reduce.cuh"

namespace ampflash::cuda::flash {

inline constexpr int kMergeLaneDims = 8;  // one 16-byte load

// One warp merges the flash-decoding splits of one query vector. Its lanes form kTeams teams, and each team sums every
// kTeams-th split. Each lane takes kMergeLaneDims dimensions, and loads kBatch splits at once to hide latency.
//
// A split with no keys leaves its output uninitialised. With few splits, that output is loaded anyway and then ignored,
// which is faster than checking first.
template <int kTeams, int kBatch>
class SplitMerger {
 public:
  // Starts the loads, without waiting for them. `dim` is the lane's first dimension in a split's stored output.
  __device__ SplitMerger(const Launch& launch, HalfType type, int pair, int dim)
      : launch_(launch), type_(type), index_(partial_index(launch, pair)), dim_(dim), log_weight_(load_log_weight(0)) {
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

  // Adds up the teams' sums, normalises them and writes the output. With four teams, four lanes have the same 8
  // dimensions, and the lane in team t writes dimensions 2t and 2t + 1 of those 8.
  __device__ void store(RowAndHead place) const {
    float weight = weight_;
#pragma unroll
    for (int distance = kTeamLanes; distance < kWarpSize; distance *= 2)
      weight += __shfl_xor_sync(kAllLanes, weight, distance);
    float four[4];
    if constexpr (kTeams > 1) {
#pragma unroll
      for (int j = 0; j < 4; ++j) four[j] = share_sums(sums_[j], sums_[j + 4], 2 * kTeamLanes);
    }
    const float inverse = weight == 0 ? 0 : fast_inverse(weight);
    const AttentionArgs& args = launch_.args;
#pragma unroll
    for (int i = 0; i < 4 / kTeams; ++i) {
      const auto sum = [&](int j) {
        return kTeams == 1 ? sums_[2 * i + j] : share_sums(four[j], four[j + 2], kTeamLanes);
      };
      const uint32_t word = pack_halves(type_, sum(0) * inverse, sum(1) * inverse);
      const int in_group = dim_ & (Partials::kGroupDims - 1);
      const int dim = dim_ - in_group + Partials::dim_in_group(args.cache.codec, in_group / kMergeLaneDims, team() + i);
      if (dim < args.head_dim) *reinterpret_cast<uint32_t*>(output_row(args, place) + dim) = word;
      if (i == 0 && dim == 0) store_log_sum_exp(args, place, reference_ + fast_log2(weight));
    }
  }

 private:
  static constexpr int kTeamLanes = kWarpSize / kTeams;
  static constexpr bool kReadsAll = kBatch * kTeams < kMergedAtOnce;
  static_assert(kMergedAtOnce == kWarpSize, "each lane computes the weight of one split");
  static_assert(kTeams == 1 || kTeams == 4);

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
    for (int j = 0; j < kMergeLaneDims; j += 2) {
      const float2 two = unpack_halves(type_, words[j / 2]);
      sums_[j] += weight * two.x;
      sums_[j + 1] += weight * two.y;
    }
  }

  const Launch& launch_;
  HalfType type_;
  int index_;
  int dim_;
  float log_weight_;  // log2 softmax denominator of one split; each lane loads a different split's
  uint4 outputs_[kBatch];
  float reference_ = std::numeric_limits<float>::lowest();
  float weight_ = 0;
  float sums_[kMergeLaneDims] = {};
};

}  // namespace ampflash::cuda::flash
