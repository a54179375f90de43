// The layout of one pipeline stage in shared memory for weights in ggml's block types (kernels/ggml_tile.h).
#pragma once

#include "kernels/cuda/linear/stage.cuh"

namespace ampflash::cuda {

// To keep the build short, one kernel serves all formats of more than 5 bits (`kWideOf`) and another all the rest. Each
// branches on the format as it runs. If `kOnlyOf` names a format, the kernel serves that alone, with no branches.
template <bool kWideOf, Arithmetic kArithmeticOf, int kRowsOf, GgmlFormat kOnlyOf = GgmlFormat{}>
struct GgmlStage : StageShape<kArithmeticOf, kRowsOf, false> {
  using Shape = StageShape<kArithmeticOf, kRowsOf, false>;

  static constexpr Codec kCodec = Codec::kGgml;
  static constexpr bool kWide = kWideOf;
  static constexpr bool kHasOneFormat = kOnlyOf.bits > 0;
  // The formats with the fewest and the most bytes in a tile, among those that the kernel serves.
  static constexpr GgmlFormat kSmallest = kHasOneFormat ? kOnlyOf : kWide ? kQ6K : kIq4Xs;
  static constexpr GgmlFormat kLargest =
      kHasOneFormat ? kOnlyOf : GgmlFormat{.bits = kWide ? 8 : 5, .has_minimums = !kWide};
  // Whether the kernel may need add_minimums(). Per-token int8 does not: its requantized weights include the minimums.
  static constexpr bool kMayAddMinimums = kLargest.has_minimums && kArithmeticOf != Arithmetic::kInt8PerToken;

  static constexpr int kInputs = kLargest.tile_inputs();
  static constexpr int kSlabs = kInputs / kSlabInputs;
  static constexpr int kTileBytes = kLargest.tile_bytes();
  static constexpr int kGroupSize = GgmlFormat::kInt8GroupSize;
  static constexpr int kInt8Slabs = kArithmeticOf == Arithmetic::kInt8 ? 1 : 2;
  static constexpr bool kMayHaveZeros = true;
  static constexpr bool kRescalesTotal = false;

  static constexpr int kRowsOffset = Shape::kStrips * kTileBytes;
  static constexpr int kRowBytes = kInputs * (Shape::kInt8Rows ? 1 : 2);
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;
  static constexpr int kRowScalesOffset = kRowsOffset + kRowsOf * kRowBytes;
  // The activations' sum in each quantization group, as [rows][4 groups] words made by split_in_bf16().
  static constexpr int kRowSumsOffset =
      kRowScalesOffset + (kArithmeticOf == Arithmetic::kInt8 ? kSlabs * kRowsOf * 4 : 0);
  static constexpr int kBytes = kRowSumsOffset + (kMayAddMinimums ? kSlabs * kRowsOf * 4 : 0);
  static constexpr int kCount = Shape::count_for(kBytes);

  // Returns `format.ggml`, with the fields that are known at compile time set to constants, so that branches on them
  // are compiled away.
  __device__ static GgmlFormat known(const MatrixFormat& format) {
    if constexpr (kHasOneFormat)
      return {kOnlyOf.bits, kOnlyOf.reach, kOnlyOf.two_levels, kOnlyOf.has_minimums, kOnlyOf.has_table};
    GgmlFormat ggml = format.ggml;
    if (kWide) ggml.has_minimums = ggml.has_table = false;
    return ggml;
  }

  // Swizzle for bf16 activations. ldmatrix reads the same 16-byte chunk of eight rows at once, and the XOR puts those
  // in different banks.
  __device__ static int row_offset(int row, int chunk) {
    return kRowsOffset + (row * kRowChunks + (chunk ^ (row % 8))) * kChunkBytes;
  }

  __device__ static int row_scale_offset(unsigned row) { return kRowScalesOffset + 4 * Shape::row_scale_index(row); }
};

template <typename StageT>
concept HoldsGgml = StageT::kCodec == Codec::kGgml;

__device__ __forceinline__ uint32_t twice_in_bf16(float value) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %1;" : "=r"(pair) : "f"(value));
  return pair;
}

// Two bf16 values whose sum is `value`, to 17 significant bits.
__device__ __forceinline__ uint32_t split_in_bf16(float value) {
  return narrow_pair(value, value - widen_pair(twice_in_bf16(value)).y);
}

// Sums the bf16 activations of each quantization group in a pipeline stage, for add_minimums(). Each thread reads the
// chunks that it copied itself, so no barrier is needed between the copy and this call. Four neighbouring lanes then
// hold one group's 32 activations, and a single mma with a matrix of ones adds them up.
template <typename StageT>
__device__ __forceinline__ void sum_groups(std::byte* stage) {
  constexpr int kRowsAtOnce = StageT::kThreads / StageT::kRowChunks;
  constexpr int kChunks = StageT::kRows / kRowsAtOnce;
  static_assert(StageT::kRows % kRowsAtOnce == 0);
  const std::byte* first = stage + StageT::row_offset(static_cast<int>(threadIdx.x / StageT::kRowChunks),
                                                      static_cast<int>(threadIdx.x % StageT::kRowChunks));
  Pack<uint32_t, 4> chunks[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) chunks[i] = load_as<Pack<uint32_t, 4>>(first + i * kRowsAtOnce * StageT::kRowBytes);
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    float sums[4] = {};
    mma_half<true>(sums, chunks[i].at, kBf16Ones, kBf16Ones);
    store_as(stage + StageT::kRowSumsOffset + (i * StageT::kThreads + threadIdx.x) / 4 * 4,
             split_in_bf16(sums[0] + sums[2]));
  }
}

}  // namespace ampflash::cuda
