// The matmul classes for weights in ggml's block types. Such a weight is scale * level + minimum, with a scale and a
// minimum for each quantization group (kernels/ggml_tile.h). The classes have the interface described in
// tile_matmul.cuh, except that multiply(stage, 0) also reads shared memory, for the pipeline stage's scales.
#pragma once

#include "kernels/cuda/linear/ggml_operands.cuh"
#include "kernels/cuda/linear/per_token.cuh"

namespace ampflash::cuda {

// Adds the minimums' contribution to the totals. Each group contributes its minimum times the sum of its activations,
// so this is a small matmul of its own, over the stage's four groups. For precision, each minimum and each sum is split
// into a high and a low bf16 value, and one mma adds all four cross products. The split is exact for the minimums,
// which have at most 17 significant bits.
template <typename StageT>
__device__ __forceinline__ void add_minimums(TileSums (&sums)[StageT::kRowTiles], const Operands<StageT>& stage,
                                             const OwnGroups& own) {
  if constexpr (StageT::kMayAddMinimums) {
    if (!stage.format().has_minimums) return;
    uint32_t fragments[2][4];
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      const float minimum = own.minimums[output];
      const uint32_t high = twice_in_bf16(minimum);
      const float rest = minimum - widen_pair(high).y;
      fragments[output / 2][output % 2] = high;
      fragments[output / 2][2 + output % 2] = twice_in_bf16(rest);
    }
#pragma unroll
    for (int tile = 0; tile < StageT::kRowTiles; ++tile) {
      const uint32_t sum = stage.row_sum(tile);
      mma_half<true>(sums[tile].at[0], fragments[0], sum, sum);
      mma_half<true>(sums[tile].at[1], fragments[1], sum, sum);
    }
  }
}

// The matmul in bf16 or int8. The tensor cores multiply the weights' unscaled integer levels, which both types hold
// exactly. Each quantization group is summed separately, scaled, and added to the total, in the same order for any
// number of rows.
template <typename StageT>
class GgmlMatmul {
  static constexpr int kTiles = StageT::kRowTiles;

 public:
  // How many calls of read() a pipeline stage takes. Each loads the activations of 8 rows and 32 inputs.
  static constexpr int kReads = StageT::kSlabs * kTiles;

  TileSums sums[kTiles] = {};

  __device__ GgmlMatmul() {
    // kept() pins the accumulators' starting value in registers, or the compiler would reload it for every mma.
#pragma unroll
    for (int i = 0; i < 4 && kInt8; ++i) start_[i] = kept(std::bit_cast<int>(kIntegerShift));
  }

  __device__ __forceinline__ void read(const Operands<StageT>& stage, int index) {
    const int slab = index / kTiles;
    const int tile = index % kTiles;
    if (tile == 0) stage.read(slabs_, slab);
    if constexpr (kInt8) {
      int8_inputs_[index] = stage.int8_inputs(tile, slab).at[0];
      if (tile % 2 == 0) row_scales_[index / 2] = stage.row_scales(tile, slab);
    } else {
      inputs_[index] = stage.inputs(tile, slab);
    }
  }

  __device__ __forceinline__ void multiply(const Operands<StageT>& stage, int index) {
    const int tile = index % kTiles;
    if (index == 0) enter_stage(stage);
    if (tile == 0) enter_slab(stage, index / kTiles);
#pragma unroll
    for (int group = 0; group < kSlabGroups; ++group) {
      if constexpr (kInt8) {
        add_int8_group(sums[tile], index, group);
      } else {
        add_bf16_group(sums[tile], index, group);
      }
    }
  }

  __device__ void finish() {}

 private:
  static constexpr bool kInt8 = StageT::kArithmetic == Arithmetic::kInt8;
  // How many quantization groups a slab (32 inputs) has. A kWide kernel serves both 6-bit weights, whose groups have 16
  // inputs, and 8-bit weights, whose groups of 32 it treats as two of 16.
  static constexpr int kSlabGroups = StageT::kWide ? 2 : 1;
  // Whether lanes exchange a group's scales (share_scales()) after the group's first mma instructions instead of before
  // them. The result is the same, and the condition was chosen by timing.
  static constexpr bool kScalesComeLate = !kInt8 && !StageT::kTall && !StageT::kMayAddMinimums;

  __device__ __forceinline__ void enter_stage(const Operands<StageT>& stage) {
    const OwnGroups own = stage.groups();
    add_minimums(sums, stage, own);
#pragma unroll
    for (int output = 0; output < 4; ++output)
      own_scales_[output] = own.scales[output] * (kInt8 ? 1 : kBf16LevelDivisor);
  }

  __device__ __forceinline__ void share_scales(int slab, int group) {
#pragma unroll
    for (int output = 0; output < 4; ++output)
      scales_[group][output] = from_group(own_scales_[output], slab * kSlabGroups + group);
  }

  __device__ __forceinline__ void enter_slab(const Operands<StageT>& stage, int slab) {
#pragma unroll
    for (int group = 0; group < kSlabGroups && !kScalesComeLate; ++group) share_scales(slab, group);
    const LevelBytes bytes = stage.decode(slabs_[slab], slab);
    const float bf16_offset = static_cast<float>(-stage.bias()) / kBf16LevelDivisor;
    const uint32_t offset = kInt8 ? (128 - stage.bias()) * 0x01010101U : narrow_pair(bf16_offset, bf16_offset);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4;
      const int output = i % 4;
      uint32_t* pairs = &weights_.pairs[output][2 * half];
      if constexpr (kInt8) {
        pairs[0] = (bytes.at[half][output] + offset) ^ 0x80808080U;
      } else if constexpr (StageT::kHasOneFormat && StageT::kLargest == kQ4K) {
        pairs[0] = int4_bf16_pair(slabs_[slab].first.at[output], half == 1, offset);
        pairs[1] = int4_bf16_pair(slabs_[slab].first.at[output] >> 8, half == 1, offset);
      } else {
        pairs[0] = bytes_bf16_pair(even_bytes(bytes.at[half][output]), offset);
        pairs[1] = bytes_bf16_pair(odd_bytes(bytes.at[half][output]), offset);
      }
    }
  }

  __device__ __forceinline__ void add_bf16_group(TileSums& total, int index, int group) {
    TileSums unscaled{};
#pragma unroll
    for (int i = 0; i < 4 / kSlabGroups; ++i) {
      const int pair = 2 * (group + i / 2);
      const uint32_t (&even)[4] = weights_.pairs[i % 2 * 2];
      const uint32_t (&odd)[4] = weights_.pairs[i % 2 * 2 + 1];
      mma_half<true>(unscaled.at[i % 2], {even[pair], odd[pair], even[pair + 1], odd[pair + 1]},
                     inputs_[index].at[pair], inputs_[index].at[pair + 1]);
    }
    if (kScalesComeLate && index % kTiles == 0) share_scales(index / kTiles, group);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      total.of(i / 2, i % 2) = fmaf(unscaled.of(i / 2, i % 2), scales_[group][i / 2], total.of(i / 2, i % 2));
  }

  // The int32 accumulators start at the bit pattern of kIntegerShift. Read as a float, each then equals kIntegerShift
  // plus its sum, so no conversion is needed. The multiply-add that scales the sum subtracts scale * kIntegerShift
  // again. That product is exact, because a scale has few significant bits.
  __device__ __forceinline__ void add_int8_group(TileSums& total, int index, int group) const {
    const uint2 inputs = int8_inputs_[index];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t shifted[4];
      const uint32_t (&even)[4] = weights_.pairs[2 * half];
      const uint32_t (&odd)[4] = weights_.pairs[2 * half + 1];
      if constexpr (StageT::kWide) {
        mma_int8_from(shifted, start_, uint2{even[2 * group], odd[2 * group]}, group == 0 ? inputs.x : inputs.y);
      } else {
        mma_int8_from(shifted, start_, {even[0], odd[0], even[2], odd[2]}, inputs);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = scales_[group][2 * half + i / 2];
        const float scaled = fmaf(__uint_as_float(shifted[i]), scale, scale * -kIntegerShift);
        total.at[half][i] = fmaf(scaled, row_scales_[index / 2].at[index % 2 * 2 + i % 2], total.at[half][i]);
      }
    }
  }

  GgmlWords slabs_[StageT::kSlabs];
  FourWords inputs_[kReads];
  uint2 int8_inputs_[kReads];
  Pack<float, 4> row_scales_[kReads / 2];
  uint32_t start_[4];
  float own_scales_[4];
  float scales_[kSlabGroups][4];
  SlabWeights weights_;  // in int8, pairs[output][0] and [2] hold four weights each, and [1] and [3] are unused
};

// Per-token int8: requantizes the weights to int8 with one scale for each output, as GgmlFolding defines.
template <typename StageT>
class GgmlPerTokenMatmul : public PerTokenTotals<StageT> {
  using Totals = PerTokenTotals<StageT>;
  static constexpr int kTiles = StageT::kRowTiles;

 public:
  using Totals::Totals;

  __device__ __forceinline__ void read(const Operands<StageT>& stage, int index) {
    const int first = index / kTiles * 2;
#pragma unroll
    for (int slab = first; slab < first + 2; ++slab) {
      if (index % kTiles == 0) stage.read(slabs_, slab);
    }
    this->inputs_[index] = stage.int8_inputs(index % kTiles, first);
  }

  __device__ __forceinline__ void multiply(const Operands<StageT>& stage, int index) {
    if (index == 0) enter_stage(stage);
    const int first = index / kTiles * 2;
#pragma unroll
    for (int slab = first; slab < first + 2; ++slab) {
      if (index % kTiles == 0) requantize(stage.decode(slabs_[slab], slab), slab);
    }
    this->add_part(index);
  }

 private:
  __device__ __forceinline__ void enter_stage(const Operands<StageT>& stage) {
    const OwnGroups own = stage.groups();
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      const GgmlFolding folding({own.scales[output], own.minimums[output]}, this->factors_.at[output]);
      multipliers_[output] = folding.multiplier;
      // requantize() computes two weights in the 16-bit halves of one multiply-add. Adding 2^15 to each half keeps the
      // low one from going negative and borrowing from the high one. The XOR there removes the 2^15 again.
      addends_[output] = (0x8000U + folding.addend - stage.bias() * folding.multiplier) * 0x10001U;
    }
  }

  __device__ __forceinline__ void requantize(const LevelBytes& bytes, int slab) {
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      uint32_t multiplier = 0;
      uint32_t addend = 0;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (half == 0 || StageT::kWide) {
          multiplier = from_group(multipliers_[output], StageT::kWide ? 2 * slab + half : slab);
          addend = from_group(addends_[output], StageT::kWide ? 2 * slab + half : slab);
        }
        const uint32_t word = bytes.at[half][output];
        this->weights_[slab][output / 2][2 * half + output % 2] =
            __byte_perm(even_bytes(word) * multiplier + addend, odd_bytes(word) * multiplier + addend, 0x7351) ^
            0x80808080U;
      }
    }
  }

  GgmlWords slabs_[StageT::kSlabs];
  uint32_t multipliers_[4];
  uint32_t addends_[4];
};

}  // namespace ampflash::cuda
