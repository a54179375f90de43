// One thread's part (eight columns of one row) of the fused residual add and RMSNorms. The standalone norm kernel and
// the fused matmul kernel share this code. They must give identical bits, so it uses intrinsics with explicit rounding.
#pragma once

#include "kernels/cuda/partial_sums.cuh"
#include "kernels/cuda/reduce.cuh"

namespace ampflash::cuda {

inline constexpr int kSliceColumns = 8;

// Sums each component over the warp's lanes.
__device__ __forceinline__ float4 warp_sums(float4 own) {
  return {warp_reduce(own.x, Sum{}), warp_reduce(own.y, Sum{}), warp_reduce(own.z, Sum{}), warp_reduce(own.w, Sum{})};
}

// Sums `own`, which is the same in all lanes of a warp, over the block's warps. `of_warp` is shared memory. No barrier
// follows its reads, so two calls must not use the same array.
__device__ __forceinline__ float4 block_sums(float4 own, float4* of_warp) {
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) of_warp[threadIdx.x / kWarpSize] = own;
  __syncthreads();
  return warp_sums(lane < blockDim.x / kWarpSize ? of_warp[lane] : float4{});
}

class NormSlice {
 public:
  using Values = Pack<float, kSliceColumns>;

  // Threads past the row's end load its last elements again, so that no branch delays the loads.
  __device__ NormSlice(const AddNormArgs& args, int column)
      : args_(args), inside_(column < args.width), column_(min(column, args.width - kSliceColumns)) {}

  // Loads this thread's RMSNorm weights; a null pointer gives ones.
  [[nodiscard]] __device__ __forceinline__ Values load_gains(const float* gains) const {
    return gains != nullptr ? load_as<Values>(gains + column_) : Values{{1, 1, 1, 1, 1, 1, 1, 1}};
  }

  // The "branch" is the term added to the residual. load() reads both from memory. A kernel that already has the branch
  // in registers calls load_residual() and set_branch() instead.
  __device__ __forceinline__ void load_residual(int row) {
    index_ = row * args_.width + column_;
    residual_ = args_.starts_stream ? Values{} : load_as<Values>(args_.residual + index_);
  }
  __device__ __forceinline__ void set_branch(const Values& branch) { branch_ = branch; }

  template <int kPartialSums>
  __device__ __forceinline__ void load(int row) {
    load_residual(row);
    branch_ = PendingSum<kSliceColumns, kPartialSums>(args_.branch + index_, args_.partial_sums).sum();
  }

  // Returns four dot products over the warp's columns: (b.b, r.r, r.g, g.g).
  // Here b = branch, r = residual, and g = b * branch_gains.
  // The new residual is r + f * g, where f is the branch's RMSNorm factor, found from b.b.
  // Its sum of squares is r.r + 2 f r.g + f^2 g.g, so one reduction serves both norms.
  __device__ __forceinline__ float4 warp_dots(const Values& branch_gains) {
    float4 own{};
#pragma unroll
    for (int i = 0; i < kSliceColumns; ++i) {
      own.x = fmaf(branch_.at[i], branch_.at[i], own.x);
      branch_.at[i] = __fmul_rn(branch_.at[i], branch_gains.at[i]);
      own.y = fmaf(residual_.at[i], residual_.at[i], own.y);
      own.z = fmaf(residual_.at[i], branch_.at[i], own.z);
      own.w = fmaf(branch_.at[i], branch_.at[i], own.w);
    }
    return warp_sums(inside_ ? own : float4{});
  }

  // The RMSNorm factor of a row whose squares have this sum.
  [[nodiscard]] __device__ __forceinline__ float factor_of(float squares) const {
    return rsqrtf(fmaf(squares, __frcp_rn(static_cast<float>(args_.width)), args_.epsilon));
  }

  // Writes the new residual, and its RMSNorm with the weights `next_gains`. `dots` is warp_dots() summed over the whole
  // row. Returns the normed values in bf16, or zeros for a thread past the row's end.
  __device__ __forceinline__ uint4 store(int row, float4 dots, const Values& next_gains) {
    const auto [bb, rr, rg, gg] = dots;
    const float factor = args_.branch_norm != nullptr ? factor_of(bb) : 1;
    const float squares = fabsf(fmaf(factor, fmaf(factor, gg, 2 * rg), rr));
    next_factor_ = factor_of(squares * args_.scale * args_.scale);
    Values normed = next_gains;
#pragma unroll
    for (int i = 0; i < kSliceColumns; ++i) {
      residual_.at[i] = fmaf(factor, branch_.at[i], residual_.at[i]) * args_.scale;
      normed.at[i] *= residual_.at[i] * next_factor_;
    }
    if (!inside_) return {};
    const uint4 pairs{narrow_pair(normed.at[0], normed.at[1]), narrow_pair(normed.at[2], normed.at[3]),
                      narrow_pair(normed.at[4], normed.at[5]), narrow_pair(normed.at[6], normed.at[7])};
    store_as(args_.normed + index_, pairs);
    store_as(args_.residual + index_, residual_);
    if (args_.tap != nullptr) store_bf16(args_.tap + row * args_.tap_stride + column_, residual_);
    if (column_ + kL2LineBytes / 2 <= args_.width) discard_partial_sums(args_.branch + index_, args_.partial_sums);
    return pairs;
  }

  // Writes a second RMSNorm of the new residual, with the weights `gains`, to `out`. Call it after store().
  __device__ __forceinline__ void store_copy(Bf16* out, const Values& gains) const {
    Values normed = gains;
#pragma unroll
    for (int i = 0; i < kSliceColumns; ++i) normed.at[i] *= residual_.at[i] * next_factor_;
    if (inside_) store_bf16(out + index_, normed);
  }

 private:
  const AddNormArgs& args_;
  bool inside_;
  int column_;
  int index_ = 0;
  float next_factor_ = 0;
  Values residual_;
  Values branch_;
};

}  // namespace ampflash::cuda
