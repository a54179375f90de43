// Copies a batch's activations from their scattered rows into a pipeline stage, in the layout of linear/stage.cuh.
#pragma once

#include "kernels/cuda/experts/batch.cuh"
#include "kernels/cuda/linear/tile_copier.cuh"

namespace ampflash::cuda {

template <typename StageT>
inline constexpr bool kHasGroupSums = requires { requires StageT::kMayAddMinimums; };

template <typename StageT>
class GatheredRows {
 public:
  __device__ __forceinline__ GatheredRows(const GroupedMatmul& matmul, const BlockBatch& batch)
      : x_(static_cast<const uint4*>(matmul.x)) {
    const int chunk = static_cast<int>(threadIdx.x) % StageT::kRowChunks;
    const int row_chunks = kInt8 ? matmul.steps * kStepChunks : matmul.weights.inputs / 8;
    const auto source_of = [&](int row, int first_chunk) {
      const unsigned pair = batch.pair(row);
      return row < batch.rows ? static_cast<int>(pair / matmul.pairs_in_row) * row_chunks + first_chunk : kNoRow;
    };
#pragma unroll
    for (int i = 0; i < kCopies; ++i) sources_[i] = source_of(own_row() + i * kRowsAtOnce, chunk);
    chunks_left_ = row_chunks - chunk;
    if constexpr (kInt8) {
      constexpr int kRun = 2 * StageT::kInt8Slabs;  // how many 16-byte chunks of one row are adjacent in the stage
      const int row = own_row();
      place_ = StageT::kRowsOffset + row / kTileRows * kTileRows * StageT::kRowBytes +
               ((chunk / kRun * kTileRows + row % kTileRows) * kRun + chunk % kRun) * kChunkBytes;
      groups_source_ = source_of(static_cast<int>(threadIdx.x % kWarpSize), StageT::kRowChunks);
    } else {
      place_ = StageT::row_offset(own_row(), chunk);
    }
    place_ = kept(ring_address() + place_);
  }

  // Starts the copies of the current step along K. Missing rows, and inputs past a row's end, become zeros.
  __device__ __forceinline__ void copy(int stage) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (kRowsAtOnce > StageT::kRows && own_row() >= StageT::kRows) break;
      copy_async_or_zero(stage + place_ + i * kRowsAtOnce * StageT::kRowBytes, x_ + sources_[i],
                         sources_[i] != kNoRow && chunks_left_ > 0);
    }
    if constexpr (kInt8) copy_groups(stage);
  }

  __device__ __forceinline__ void advance() {
    x_ += kStepChunks;
    chunks_left_ -= kStepChunks;
  }

 private:
  static constexpr bool kInt8 = StageT::kInt8Rows;
  static constexpr int kStepChunks = StageT::kRowChunks + (kInt8 ? sizeof(Int8Groups) / kChunkBytes : 0);
  static constexpr int kRowsAtOnce = kExpertThreads / StageT::kRowChunks;
  static constexpr int kCopies = ceil_div(StageT::kRows, kRowsAtOnce);
  static constexpr int kNoRow = -1;

  __device__ static int own_row() { return static_cast<int>(threadIdx.x) / StageT::kRowChunks; }

  // Copies the int8 activations' Int8Groups. Lane r of warp g copies row r's scale for quantization group g. Warp 0
  // also copies the rows' group sums, if the stage has room for them.
  __device__ __forceinline__ void copy_groups(int stage) const {
    const auto group = static_cast<int>(threadIdx.x / kWarpSize);
    const auto row = static_cast<int>(threadIdx.x % kWarpSize);
    const bool exists = groups_source_ != kNoRow && chunks_left_ > 0;
    const auto* source = reinterpret_cast<const Int8Groups*>(x_ + groups_source_);
    stage += ring_address();
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(
                     stage + StageT::row_scale_offset(row) + group * StageT::kRows * 4),
                 "l"(&source->scales[group]),
                 "r"(static_cast<int>(exists && group < StageT::kInputs / StageT::kGroupSize)));
    if constexpr (kHasGroupSums<StageT>) {
      copy_async_if(exists && group == 0, stage + StageT::kRowSumsOffset + row * kChunkBytes,
                    reinterpret_cast<const std::byte*>(&source->sums));
    }
  }

  const uint4* x_;
  int sources_[kCopies];  // where each of this thread's copies reads, in 16-byte chunks from `x_`
  int groups_source_ = kNoRow;
  int chunks_left_;
  int place_;
};

}  // namespace ampflash::cuda
