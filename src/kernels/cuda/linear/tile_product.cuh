// Multiplies one stage on the tensor cores.
//
// Codes enter as the small integers code - zero, which bf16 holds exactly. A group's sum is scaled afterwards, in
// fp32, so no weight is ever rounded.
#pragma once

#include <cuda_fp16.h>

#include "kernels/cuda/linear/stage.cuh"

namespace ampflash::cuda {

// A thread's four outputs for two rows: [output / 2][output % 2 * 2 + row], as two instructions leave them.
struct TileSums {
  float at[2][4];

  [[nodiscard]] __device__ float4 of_row(int row) const {
    return {at[0][row], at[0][2 + row], at[1][row], at[1][2 + row]};
  }
};

// A thread's weights for one slab: [output][pair of inputs], in bf16.
struct SlabWeights {
  uint32_t pairs[4][4];
};

__device__ __forceinline__ void multiply_slab(TileSums& sums, const SlabWeights& weights, uint4 inputs) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t (&even)[4] = weights.pairs[2 * half];
    const uint32_t (&odd)[4] = weights.pairs[2 * half + 1];
    mma_bf16(sums.at[half], {even[0], odd[0], even[1], odd[1]}, inputs.x, inputs.y);
    mma_bf16(sums.at[half], {even[2], odd[2], even[3], odd[3]}, inputs.z, inputs.w);
  }
}

// In bf16, 0x4300 is 128 and its lowest bit is worth 1: OR-ing a code in gives 128 + code.
inline constexpr uint32_t kTwice128 = 0x43004300U;

inline constexpr uint32_t kTwiceMinus128 = 0xc300c300U;

// (bits & mask) | filler, which the compiler would make two instructions.
__device__ __forceinline__ uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t filler) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(filler));
  return result;
}

// Ampere has no bf16 addition, only a multiply-add.
__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) {
  constexpr uint32_t kTwiceOne = 0x3f803f80U;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(kTwiceOne), "r"(b));
  return a;
}

template <Codec kCodec>
__device__ __forceinline__ uint32_t centred_pair(uint32_t codes, uint32_t minus_offset) {
  if constexpr (kCodec == Codec::kInt4) return add_pairs(mask_into(codes, 0x000f000fU, kTwice128), minus_offset);
  // A byte's sign lands on the exponent's lowest bit, and turns -128 into -256.
  return add_pairs(mask_into(codes, 0x007f007fU, kTwice128), mask_into(codes, 0x00800080U, kTwiceMinus128));
}

struct Group {
  float scales[4];
  uint32_t minus_offsets[4];  // -(128 + zero), twice
};

template <typename StageT>
__device__ __forceinline__ Group read_group(const std::byte* stage, int index, const MatrixFormat& format, Lane lane) {
  const int first = index * kStripOutputs + 4 * lane.column;
  const auto scales = load_as<uint2>(stage + kTileCodeBytes + first * 2);
  const uint32_t zeros =
      format.has_zeros ? load_as<uint16_t>(stage + StageT::kZerosOffset + first / 2) : kSymmetricInt4Zero * 0x1111U;
  Group group{};
#pragma unroll
  for (int output = 0; output < 4; ++output) {
    const auto scale = static_cast<uint16_t>((output < 2 ? scales.x : scales.y) >> (output % 2 * 16));
    group.scales[output] = format.bf16_scales ? widen_pair(scale).x : __half2float(__ushort_as_half(scale));
    group.minus_offsets[output] = (zeros >> (4 * output) & 0xfU) * 0x10001U + kTwiceMinus128;
  }
  return group;
}

template <typename StageT>
__device__ __forceinline__ SlabWeights read_weights(const std::byte* stage, int slab, const Group& group, Lane lane) {
  constexpr int kWords = StageT::kWordsPerEight;
  constexpr int kWordPairs = 4 / kWords;
  SlabWeights weights;
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    const auto words =
        load_as<uint4>(stage + StageT::codes_offset((4 * slab + lane.quarter) * kWords + word, lane.column));
    const uint32_t of_output[4] = {words.x, words.y, words.z, words.w};
#pragma unroll
    for (int i = 0; i < 4 * kWordPairs; ++i) {
      const int output = i / kWordPairs;
      const uint32_t codes = of_output[output] >> code_shift(4 * kWords, i % kWordPairs * 2);
      weights.pairs[output][word * kWordPairs + i % kWordPairs] =
          StageT::kCodec == Codec::kBf16 ? codes : centred_pair<StageT::kCodec>(codes, group.minus_offsets[output]);
    }
  }
  return weights;
}

template <typename StageT>
__device__ __forceinline__ uint4 read_inputs(const std::byte* stage, int row_tile, int slab, Lane lane) {
  return load_as<uint4>(stage + row_tile * kTileRows * StageT::kRowBytes +
                        StageT::row_offset(lane.line, 4 * slab + lane.quarter));
}

template <typename StageT>
  requires(StageT::kCodec != Codec::kBf16)
__device__ __forceinline__ void multiply_stage(TileSums (&sums)[StageT::kRowTiles], const std::byte* stage,
                                               const MatrixFormat& format, Lane lane) {
  constexpr int kGroupSlabs = StageT::kGroupSize / kSlabInputs;
  // With many rows, overlapping the groups would take more registers than there are.
  constexpr int kGroupsAtOnce = StageT::kRowTiles < 8 ? 4 : 1;
#pragma unroll kGroupsAtOnce
  for (int first_slab = 0; first_slab < StageT::kSlabs; first_slab += kGroupSlabs) {
    const Group group = read_group<StageT>(stage, first_slab / kGroupSlabs, format, lane);
    SlabWeights weights[kGroupSlabs];
#pragma unroll
    for (int slab = 0; slab < kGroupSlabs; ++slab) {
      weights[slab] = read_weights<StageT>(stage, first_slab + slab, group, lane);
    }
#pragma unroll
    for (int tile = 0; tile < StageT::kRowTiles; ++tile) {
      TileSums unscaled{};
#pragma unroll
      for (int slab = 0; slab < kGroupSlabs; ++slab) {
        multiply_slab(unscaled, weights[slab], read_inputs<StageT>(stage, tile, first_slab + slab, lane));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[tile].at[i / 4][i % 4] += unscaled.at[i / 4][i % 4] * group.scales[i / 2];
    }
  }
}

template <typename StageT>
  requires(StageT::kCodec == Codec::kBf16)
__device__ __forceinline__ void multiply_stage(TileSums (&sums)[StageT::kRowTiles], const std::byte* stage,
                                               const MatrixFormat& /*format*/, Lane lane) {
  const SlabWeights weights = read_weights<StageT>(stage, 0, {}, lane);
#pragma unroll
  for (int tile = 0; tile < StageT::kRowTiles; ++tile) {
    multiply_slab(sums[tile], weights, read_inputs<StageT>(stage, tile, 0, lane));
  }
}

}  // namespace ampflash::cuda
