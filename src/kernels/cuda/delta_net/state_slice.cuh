// A thread's part of a Gated DeltaNet state S, in registers. A warp holds kWarpValues whole rows of S.
#pragma once

#include "kernels/cuda/delta_net/tokens.cuh"

namespace ampflash::cuda::delta {

inline constexpr int kWarpValues = 8;

// Every warp reads each token's k and q from shared memory, whose bandwidth therefore limits the speed. To read less, a
// thread holds a few columns (key dimensions) of several rows, and uses each value that it reads for all those rows.
// Lanes 2i and 2i + 1 hold the same columns, so one read serves both.
class StateSlice {
 public:
  // This thread's first row, among its warp's.
  static __device__ int first_row() { return lane() % kRowGroups * kRows; }
  // times(first, second) leaves its results spread over the lanes. If has_sum(0), this lane gets an element of
  // S * first, and if has_sum(1), one of S * second. The element's row is first_row() + summed_row().
  static __device__ bool has_sum(int vector) { return lane() / 16 == vector && (lane() & kRowGroups) == 0; }
  static __device__ int summed_row() { return lane() % 16 / (2 * kRowGroups); }

  // `rows` points at this thread's first row.
  __device__ __forceinline__ void load(const float* rows) {
    for_each([&](LaneValues& own, int row, int key) { own = load_as<LaneValues>(rows + row * kDim + key); });
  }
  __device__ __forceinline__ void store(float* rows) {
    for_each([&](LaneValues& own, int row, int key) { store_as(rows + row * kDim + key, own); });
  }

  // S = decay * S + u k^T, where k is a token's key, and u is the delta rule's correction, with one entry for each row
  // of S (see kernels/delta_net.h). `u` points at the entry for this thread's first row.
  __device__ __forceinline__ void update(float decay, const float* u, const float* k) {
    const auto updates = load_as<Pack<float, kRows>>(u);
    for_each([&](LaneValues& own, int row, int key) {
      const auto keys = load_as<LaneValues>(k + key);
#pragma unroll
      for (int i = 0; i < kLaneDims; ++i) own.at[i] = fmaf(updates.at[row], keys.at[i], __fmul_rn(decay, own.at[i]));
    });
  }

  // Multiplies S by the vector `first`, and with kBoth also by `second`. has_sum() tells which lane gets which result.
  // At each step of the reduction, two lanes swap half of their partial sums, which takes far fewer shuffles than
  // reducing each sum by itself.
  template <bool kBoth>
  __device__ __forceinline__ float times(const float* first, const float* second) {
    float sums[kRows] = {};
    float second_sums[kRows] = {};
    for_each([&](LaneValues& own, int row, int key) {
      sums[row] = dot(own, load_as<LaneValues>(first + key), sums[row]);
      if (kBoth) second_sums[row] = dot(own, load_as<LaneValues>(second + key), second_sums[row]);
    });
#pragma unroll
    for (int row = 0; row < kRows; ++row) sums[row] = share_sums(sums[row], kBoth ? second_sums[row] : sums[row], 16);
#pragma unroll
    for (int count = kRows / 2; count > 0; count /= 2) {
#pragma unroll
      for (int row = 0; row < kRows / 2; ++row) {
        if (row < count) sums[row] = share_sums(sums[row], sums[row + count], 2 * kRowGroups * count);
      }
    }
    return sums[0] + __shfl_xor_sync(kAllLanes, sums[0], kRowGroups);
  }

 private:
  static constexpr int kRows = 4;
  static constexpr int kRowGroups = kWarpValues / kRows;
  static constexpr int kRowLanes = kWarpSize / kRowGroups;  // how many lanes share a row
  static constexpr int kRuns = kDim / (kRowLanes * kLaneDims);

  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int row = 0; row < kRows; ++row)
        visit(values_[row][run], row, (run * kRowLanes + lane() / kRowGroups) * kLaneDims);
    }
  }

  LaneValues values_[kRows][kRuns] = {};
};

}  // namespace ampflash::cuda::delta
