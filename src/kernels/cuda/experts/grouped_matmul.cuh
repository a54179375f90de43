// One thread block of a grouped matmul. It has the dense matmul's pipeline stages, dequantization and schedule, and
// differs in where its rows come from and go to.
#pragma once

#include "kernels/cuda/experts/gathered_rows.cuh"
#include "kernels/cuda/linear/kernel.cuh"

namespace ampflash::cuda {

// Fills the cp.async pipeline with one strip (128 outputs) of weights and one batch's activations. wait(), refill() and
// release() work as in the dense matmul's Prefetcher (linear/prefetcher.cuh).
template <typename StageT>
class BatchPrefetcher {
 public:
  static_assert(StageT::kThreads == kExpertThreads && StageT::kCount * StageT::kBytes <= kExpertSharedBytes);

  __device__ __forceinline__ BatchPrefetcher(const GroupedMatmul& matmul, const MatrixFormat& format,
                                             const BlockBatch& batch)
      : format_(format),
        tiles_(format),
        rows_(matmul, batch),
        weights_(batch.tiles + threadIdx.x * kChunkBytes),
        steps_left_(matmul.steps) {
#pragma unroll 1
    for (; free_stage_ < kLastStage; free_stage_ += StageT::kBytes) {
      refill();
      advance();
    }
  }

  [[nodiscard]] __device__ __forceinline__ int wait() const {
    const int stage = next_stage();
    wait_copies<StageT::kCount - 2>();
    prepare_rows<StageT>(stage, format_);
    __syncthreads();
    return stage;
  }

  __device__ __forceinline__ void refill() const {
    tiles_.copy(free_stage_, weights_, steps_left_ > 0);
    rows_.copy(free_stage_);
    commit_copies();
  }

  __device__ __forceinline__ void release() {
    free_stage_ = next_stage();
    advance();
  }

 private:
  static constexpr int kLastStage = (StageT::kCount - 1) * StageT::kBytes;

  [[nodiscard]] __device__ int next_stage() const {
    return free_stage_ == kLastStage ? 0 : free_stage_ + StageT::kBytes;
  }

  __device__ __forceinline__ void advance() {
    weights_ += tiles_.tile_bytes();
    rows_.advance();
    --steps_left_;
  }

  const MatrixFormat& format_;
  TileCopier<StageT> tiles_;
  GatheredRows<StageT> rows_;
  const std::byte* weights_;
  int steps_left_;
  int free_stage_ = 0;
};

template <int kRowTiles>
__device__ __forceinline__ void store_batch(const GroupedMatmul& matmul, const BlockBatch& batch,
                                            const TileSums* sums) {
  const Lane lane;
  const int output = batch.strip * kStripOutputs + 4 * lane.column;
  const int rows = output < matmul.weights.outputs ? batch.rows : 0;
  const bool is_gated = matmul.epilogue != Epilogue::kBf16;
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const int row = i / 2 * kTileRows + 2 * lane.quarter + i % 2;
    const int64_t first = int64_t{batch.pair(row)} * matmul.weights.outputs + output;
    auto* place = reinterpret_cast<std::byte*>(matmul.out + (is_gated ? first >> 1 : first));
    const auto [a, b, c, d] = sums[i / 2].of_row(i % 2);
    if (is_gated) {
      store_if(row < rows, place, narrow_pair(gated(matmul.epilogue, a, b), gated(matmul.epilogue, c, d)));
    } else {
      store_if(row < rows, place, uint2{narrow_pair(a, b), narrow_pair(c, d)});
    }
  }
}

template <typename StageT>
__device__ __forceinline__ void multiply_batch(const GroupedMatmul& grouped, const BlockBatch& batch) {
  // A round's kernel indexes its arguments at run time to find `grouped`, which makes its fields slow to read. So the
  // two flags that every step along K reads are copied, and kept() holds them in registers.
  MatrixFormat format = grouped.weights.format;
  format.bf16_scales = kept(format.bf16_scales ? 1 : 0) != 0;
  format.has_zeros = kept(format.has_zeros ? 1 : 0) != 0;
  BatchPrefetcher<StageT> stages(grouped, format, batch);
  Operands<StageT> operands(format);
  operands.move_to(stages.wait());
  auto matmul = start_matmul<StageT>({}, {});
#pragma unroll
  for (int part = 0; part < Schedule<StageT, decltype(matmul)::kReads>::kAhead; ++part) matmul.read(operands, part);
#pragma unroll 1
  for (int steps = grouped.steps; steps > 0; --steps) multiply_stage(matmul, stages, operands);
  matmul.finish();
  store_batch<StageT::kRowTiles>(grouped, batch, matmul.sums);
  wait_copies<0>();
}

// Multiplies a batch by int4 weights. A batch of at most kRows / 2 rows takes a variant that is compiled for that many
// rows, because the tensor cores take as long for padding as for real rows.
template <int kGroupSize, bool kMayHaveZeros, Arithmetic kArithmetic, int kRows>
__device__ __forceinline__ void multiply_fitting(const GroupedMatmul& matmul, const BlockBatch& batch) {
  if (batch.rows <= kRows / 2)
    return multiply_batch<Stage<Codec::kInt4, kGroupSize, kMayHaveZeros, kArithmetic, kRows / 2>>(matmul, batch);
  multiply_batch<Stage<Codec::kInt4, kGroupSize, kMayHaveZeros, kArithmetic, kRows>>(matmul, batch);
}

template <Arithmetic kArithmetic, int kRows>
__device__ __forceinline__ void multiply_int4(const GroupedMatmul& matmul, const BlockBatch& batch) {
  const MatrixFormat& format = matmul.weights.format;
  if (format.group_size == 32) return multiply_fitting<32, true, kArithmetic, kRows>(matmul, batch);
  if (format.group_size == 64) return multiply_fitting<64, true, kArithmetic, kRows>(matmul, batch);
  if (format.has_zeros) return multiply_fitting<128, true, kArithmetic, kRows>(matmul, batch);
  multiply_fitting<128, false, kArithmetic, kRows>(matmul, batch);
}

template <Arithmetic kArithmetic, int kRows>
__device__ __forceinline__ void multiply_ggml(const GroupedMatmul& matmul, const BlockBatch& batch) {
  if (matmul.weights.format.ggml.is_wide()) return multiply_batch<GgmlStage<true, kArithmetic, kRows>>(matmul, batch);
  if (batch.rows <= kRows / 2) return multiply_batch<GgmlStage<false, kArithmetic, kRows / 2>>(matmul, batch);
  multiply_batch<GgmlStage<false, kArithmetic, kRows>>(matmul, batch);
}

template <int kRows>
__device__ __forceinline__ void multiply_bf16(const GroupedMatmul& matmul, const BlockBatch& batch) {
  constexpr Arithmetic kBf16 = Arithmetic::kBf16;
  const MatrixFormat& format = matmul.weights.format;
  switch (format.codec) {
    case Codec::kGgml:
      return multiply_ggml<kBf16, kRows>(matmul, batch);
    case Codec::kInt8:
      if (format.group_size == 64) return multiply_batch<Stage<Codec::kInt8, 64, false, kBf16, kRows>>(matmul, batch);
      return multiply_batch<Stage<Codec::kInt8, 32, true, kBf16, kRows>>(matmul, batch);
    case Codec::kFp8:
      return multiply_batch<Stage<Codec::kFp8, 64, false, kBf16, kRows>>(matmul, batch);
    case Codec::kBf16:
      return multiply_batch<Stage<Codec::kBf16, 0, false, kBf16, kRows>>(matmul, batch);
    case Codec::kInt4:
      return multiply_int4<kBf16, kRows>(matmul, batch);
  }
  __trap();  // the compiler does not check that a switch in device code has every codec
}

}  // namespace ampflash::cuda
