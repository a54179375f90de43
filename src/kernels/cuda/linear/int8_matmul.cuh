// Multiplies the int4 weights and int8 activations (W4A8) of one pipeline stage. The interface is described in
// tile_matmul.cuh.
#pragma once

#include "kernels/cuda/linear/operands.cuh"
#include "kernels/int8_rows.h"

namespace ampflash::cuda {

template <typename StageT>
class Int8Matmul {
  static constexpr int kTiles = StageT::kRowTiles;
  static constexpr int kLoadSlabs = StageT::kInt8Slabs;
  static constexpr int kRunReads = 2 * StageT::kGroupSlabs / kLoadSlabs;
  static constexpr int kGroupReads = kTiles / 2 * kRunReads;
  // Whether to pin the accumulators' starting value, kIntegerShift, in the registers `start_`. Otherwise, in blocks of
  // many rows, the compiler saves registers by reloading it for every quantization group. With groups of fewer than 128
  // inputs, those loads would be up to a quarter of all instructions.
  static constexpr bool kKeepsStart = StageT::kTall && StageT::kGroupSize < 128;

 public:
  // How many parts a pipeline stage is multiplied in; each is 8 rows by 32 or 64 inputs. Consecutive parts alternate
  // between two 8-row tiles, and each tile has two mma accumulators, so four independent chains hide mma's latency.
  static constexpr int kReads = StageT::kGroups * kGroupReads;

  TileSums sums[kTiles] = {};

  __device__ Int8Matmul() {
#pragma unroll
    for (int i = 0; i < 4 && kKeepsStart; ++i) start_[i] = kept(std::bit_cast<int>(kIntegerShift));
  }

  __device__ __forceinline__ void read(const Operands<StageT>& stage, int index) {
    const auto [group, tile, first] = place_of(index);
    if (index % kGroupReads == 0) groups_[group] = stage.group(group);
#pragma unroll
    for (int slab = first; slab < first + kLoadSlabs; ++slab) {
      if (tile == 0) slabs_[slab] = stage.slab(slab);
    }
    inputs_[index] = stage.int8_inputs(tile, first);
    if (index % kRunReads == kRunReads - 2) row_scales_[index / kRunReads] = stage.row_scales(tile, group);
  }

  __device__ __forceinline__ void multiply(const Operands<StageT>& stage, int index) {
    const auto [group, tile, first] = place_of(index);
    if (index % kGroupReads == 0) enter_group(stage.unpack(groups_[group]));
    if (first % StageT::kGroupSlabs == 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) shifted_[tile % 2][i / 4][i % 4] = std::bit_cast<uint32_t>(kIntegerShift);
    }
#pragma unroll
    for (int i = 0; i < 2 * kLoadSlabs; ++i) {
      const int slab = first + i / 2;
      if (tile == 0) widen(slab, i % 2);
      const uint2 inputs = inputs_[index].at[i / 2];
      if (kKeepsStart && slab % StageT::kGroupSlabs == 0) {
        mma_int8_from(shifted_[tile % 2][i % 2], start_, bytes_[slab][i % 2], inputs);
      } else {
        mma_int8(shifted_[tile % 2][i % 2], bytes_[slab][i % 2], inputs.x, inputs.y);
      }
    }
    if ((first + kLoadSlabs) % StageT::kGroupSlabs == 0) add_group(tile, row_scales_[index / kRunReads]);
  }

  __device__ void finish() {}

 private:
  struct Place {
    int group;
    int tile;
    int first_slab;
  };

  __device__ static constexpr Place place_of(int index) {
    const int group = index / kGroupReads;
    return {group, index % kGroupReads / kRunReads * 2 + index % 2,
            group * StageT::kGroupSlabs + index % kRunReads / 2 * kLoadSlabs};
  }

  // Converts a word's four low or four high nibbles to int8 values of (code - zero). Without zero points, each nibble
  // is put in the high half of its byte, so the values come out 16 times too large, which saves an instruction;
  // enter_group() divides the scale by 16.
  __device__ __forceinline__ static uint32_t centred_bytes(uint32_t word, bool high, uint32_t zero) {
    constexpr uint32_t kSigns = 0x80808080U;
    if constexpr (!StageT::kMayHaveZeros) {
      uint32_t bytes = high ? word : word << 4;
      asm("lop3.b32 %0, %0, 0xf0f0f0f0, %1, 0x6a;" : "+r"(bytes) : "r"(kSigns));  // (bytes & mask) ^ signs
      return bytes;
    }
    // Subtracting `zero` from four bytes at once could borrow from a neighbouring byte, so add 128 - zero, which keeps
    // each byte positive. The XOR then takes the 128 off.
    return (((high ? word >> 4 : word) & 0x0f0f0f0fU) + (kSigns - zero * 0x01010101U)) ^ kSigns;
  }

  __device__ __forceinline__ void enter_group(const Group& group) {
    group_ = group;
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      scales_[output] = group_.scales[output] * (StageT::kMayHaveZeros ? 1 : 0x1p-4F);
      shifts_[output] = scales_[output] * kIntegerShift;
    }
  }

  __device__ __forceinline__ void widen(int slab, int half) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int output = 2 * half + i % 2;
      bytes_[slab][half][i] = centred_bytes(slabs_[slab].words[0].at[output], i >= 2, group_.zeros[output]);
    }
  }

  // Scales an 8-row tile's sums for the current quantization group, and adds them to the totals. `row_scales` holds
  // this thread's two activation scales for an even tile, then its two for the next odd tile.
  __device__ __forceinline__ void add_group(int tile, const Pack<float, 4>& row_scales) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int output = i / 2;
      const int row = i % 2;
      const float shifted = __uint_as_float(shifted_[tile % 2][output / 2][output % 2 * 2 + row]);
      float& total = sums[tile].of(output, row);
      total = fmaf(fmaf(shifted, scales_[output], -shifts_[output]), row_scales.at[tile % 2 * 2 + row], total);
    }
  }

  PackedGroup groups_[StageT::kGroups];
  PackedSlab<StageT> slabs_[StageT::kSlabs];
  Pack<uint2, kLoadSlabs> inputs_[kReads];
  Pack<float, 4> row_scales_[kReads / kRunReads];
  Group group_;
  uint32_t bytes_[StageT::kSlabs][2][4];  // mma fragments: [slab of 32 inputs][pair of outputs][register]
  float scales_[4];
  float shifts_[4];  // scale * kIntegerShift, subtracted in add_group(); exact, as a scale has few bits
  // The int32 accumulators start at the bit pattern of kIntegerShift (1.5 * 2^23). Read as a float, each then equals
  // kIntegerShift plus its sum, so no conversion instruction is needed.
  uint32_t shifted_[2][2][4];
  uint32_t start_[4];
};

}  // namespace ampflash::cuda
