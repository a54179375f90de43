// Multiplies pipeline stages on the tensor cores, in bf16 or fp16.
//
// All the matmul classes have one interface. A stage is taken in kReads parts. read(stage, i) loads part i from shared
// memory into registers, and multiply(stage, i) later adds it to `sums`. finish() follows an output tile's last stage.
// The callers' loops are unrolled, so the arrays of parts live in registers, and only while they are needed.
#pragma once

#include "kernels/cuda/linear/operands.cuh"

namespace ampflash::cuda {

// A thread's fp16 accumulators for four outputs and two rows. Each word holds one output's sums for both rows.
struct Fp16Sums {
  uint32_t at[2][2];

  [[nodiscard]] __device__ float of(int output, int row) const {
    return __half2float(__ushort_as_half(static_cast<uint16_t>(at[output / 2][output % 2] >> (16 * row))));
  }
};

template <typename Sums>
__device__ __forceinline__ void multiply_slab(Sums& sums, const SlabWeights& weights, uint4 inputs) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int half = i % 2;
    const int pair = i / 2 * 2;
    const uint32_t (&even)[4] = weights.pairs[2 * half];
    const uint32_t (&odd)[4] = weights.pairs[2 * half + 1];
    const uint32_t fragment[4] = {even[pair], odd[pair], even[pair + 1], odd[pair + 1]};
    const uint2 column = pair == 0 ? uint2{inputs.x, inputs.y} : uint2{inputs.z, inputs.w};
    if constexpr (std::is_same_v<Sums, Fp16Sums>) {
      mma_fp16_sums(sums.at[half], fragment, column.x, column.y);
    } else {
      mma_half<true>(sums.at[half], fragment, column.x, column.y);
    }
  }
}

// The weights' scales are applied in one of two ways. Both take as many multiplications, but they round differently.
// - Each quantization group is summed apart, and that sum is scaled and added to the total.
// - With StageT::kRescalesTotal, the total is kept divided by the current group's scale, and is rescaled at each new
//   group. That needs no second set of accumulators, so a warp can take twice as many rows.
template <typename StageT>
class TileMatmul {
  static constexpr int kTiles = StageT::kRowTiles;

 public:
  static constexpr int kReads = StageT::kSlabs * kTiles;  // how many parts a stage has; each is 8 rows by 32 inputs

  TileSums sums[kTiles] = {};

  __device__ __forceinline__ void read(const Operands<StageT>& stage, int index) {
    const int slab = index / kTiles;
    const int tile = index % kTiles;
    if (tile == 0 && starts_group(slab)) groups_[slab] = stage.group(slab / kGroupSlabs);
    if (tile == 0) slabs_[slab] = stage.slab(slab);
    inputs_[index] = stage.inputs(tile, slab);
    if (kFp16 && starts_group(slab + 1)) row_scales_[index] = stage.template row_scales<float2>(tile, 0);
  }

  __device__ __forceinline__ void multiply(const Operands<StageT>& stage, int index) {
    const int slab = index / kTiles;
    const int tile = index % kTiles;
    if (tile == 0 && starts_group(slab)) enter_group(stage.unpack(groups_[slab]));
    if (tile == 0) weights_ = stage.dequantize(slabs_[slab], group_);
    if constexpr (StageT::kRescalesTotal) {
      if (starts_group(slab)) rescale(sums[tile], ratios_);
      multiply_slab(sums[tile], weights_, inputs_[index]);
    } else {
      if (starts_group(slab)) unscaled_[tile] = {};
      multiply_slab(unscaled_[tile], weights_, inputs_[index]);
      if (starts_group(slab + 1)) add_group(tile, row_scales_[index]);
    }
  }

  __device__ __forceinline__ void finish() {
    if constexpr (StageT::kGroups > 0) {
      constexpr float kDivisor = StageT::kCodec == Codec::kInt4 && !kFp16 ? kBf16LevelDivisor : 1;
      float factors[4];
#pragma unroll
      for (int output = 0; output < 4; ++output)
        factors[output] = (StageT::kRescalesTotal ? units_[output] : 1) * kDivisor;
      keep_order();
#pragma unroll
      for (TileSums& tile : sums) rescale(tile, factors);
      keep_order();
    }
  }

 private:
  static constexpr bool kFp16 = StageT::kArithmetic == Arithmetic::kFp16;
  static constexpr int kGroupSlabs = std::max(StageT::kGroupSlabs, 1);

  __device__ static constexpr bool starts_group(int slab) { return StageT::kGroups > 0 && slab % kGroupSlabs == 0; }

  // __fmul_rn prevents fusion with a later addition, which could otherwise make the rounding depend on the batch size.
  __device__ __forceinline__ static void rescale(TileSums& tile, const float (&factors)[4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) tile.of(i / 2, i % 2) = __fmul_rn(tile.of(i / 2, i % 2), factors[i / 2]);
  }

  __device__ __forceinline__ void enter_group(const Group& group) {
    group_ = group;
    // The accumulators are divided by the scale, so this tiny constant is added to keep the scale from being zero. It
    // is not representable in bf16 or fp16, so no scale is exactly its negative.
    constexpr float kLeastUnit = 0x1.008p-50F;
#pragma unroll
    for (int output = 0; output < 4 && StageT::kRescalesTotal; ++output) {
      const float unit = group.scales[output] + kLeastUnit;
      ratios_[output] = units_[output] * fast_inverse(unit);
      units_[output] = unit;
    }
  }

  __device__ __forceinline__ void add_group(int tile, const float2& row_scales) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int output = i / 2;
      const int row = i % 2;
      float sum = unscaled_[tile].of(output, row);
      if constexpr (kFp16) sum *= row == 0 ? row_scales.x : row_scales.y;
      sums[tile].of(output, row) = fmaf(sum, group_.scales[output], sums[tile].of(output, row));
    }
  }

  // A slab is 32 consecutive inputs. groups_[i] is used only if a quantization group starts at the stage's i-th slab.
  PackedGroup groups_[StageT::kSlabs];
  PackedSlab<StageT> slabs_[StageT::kSlabs];
  uint4 inputs_[kReads];
  float2 row_scales_[kReads];
  Group group_{};
  SlabWeights weights_;
  std::conditional_t<kFp16, Fp16Sums, TileSums> unscaled_[kTiles];
  float units_[4] = {};  // with kRescalesTotal, each output's current scale; `sums` is not yet multiplied by it
  float ratios_[4];      // the previous group's scales divided by this group's
};

}  // namespace ampflash::cuda
