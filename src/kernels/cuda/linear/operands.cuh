// Reads a pipeline stage from shared memory, and dequantizes its weights into the tensor cores' 16-bit operands.
//
// A weight enters the tensor cores unscaled, as code - zero or as its FP8 value / 256, which 16-bit floats hold
// exactly. The scale is applied to the sums afterwards, in fp32, so no weight is ever rounded.
#pragma once

#include <cuda_fp16.h>

#include "kernels/cuda/linear/stage.cuh"

namespace ampflash::cuda {

inline constexpr uint32_t kSignBits = 0x80008000U;

// (bits & mask) | filler in one instruction; the compiler would emit two.
__device__ __forceinline__ uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t filler) {
  uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(filler));
  return result;
}

// a * b + c on two bf16 values. Ampere has no separate bf16 add or multiply.
__device__ __forceinline__ uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

__device__ __forceinline__ uint32_t add_pairs(uint32_t a, uint32_t b) { return multiply_add_pairs(a, kBf16Ones, b); }

// In bf16 an int4 weight is dequantized to (code - zero) / kBf16LevelDivisor, a side effect of int4_bf16_pair().
// TileMatmul::finish() undoes the division.
inline constexpr float kBf16LevelDivisor = 64;

// Converts two integers v < 256, one in each half of `bytes`, to (v - zero) / kBf16LevelDivisor in bf16. The bits of v,
// read as a bf16, mean v * 2^-133, so one multiply-add does it. Each half of `offset` holds -zero / kBf16LevelDivisor.
__device__ __forceinline__ uint32_t bytes_bf16_pair(uint32_t bytes, uint32_t offset) {
  return multiply_add_pairs(bytes, 0x7f007f00U, offset);  // 2^127
}

// Like bytes_bf16_pair(), for the low or the high nibbles of bytes 0 and 2 of `codes`. A high nibble is left unshifted,
// as 16 times its code, and multiplied by a factor that is 16 times smaller.
__device__ __forceinline__ uint32_t int4_bf16_pair(uint32_t codes, bool high, uint32_t offset) {
  return high ? multiply_add_pairs(codes & 0x00f000f0U, 0x7d007d00U, offset)  // 2^123
              : bytes_bf16_pair(codes & 0x000f000fU, offset);
}

// Converts the low or high int4 value in bytes 0 and 2 to fp16, minus the zero point. ORing the nibble into the
// mantissa of a base, 1,024 (or 64 for a high nibble), gives base + code. Then base + zero is subtracted.
__device__ __forceinline__ uint32_t int4_fp16_pair(uint32_t codes, bool high, uint32_t zero) {
  const uint32_t bases = high ? 0x54005400U : 0x64006400U;
  const uint32_t units = high ? 0x00100010U : 0x00010001U;
  uint32_t pair = mask_into(codes, 15 * units, bases);
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(zero * units + (bases | kSignBits)));
  return pair;
}

// Converts the int8 codes in bytes 0 and 2 to bf16, as (128 + the low seven bits) + (-128 or -256). The code's sign bit
// lands on the second term's lowest exponent bit, which is what turns -128 into -256.
__device__ __forceinline__ uint32_t int8_pair(uint32_t codes) {
  constexpr uint32_t kBases = 0x43004300U;  // 128
  return add_pairs(mask_into(codes, 0x007f007fU, kBases), mask_into(codes, 0x00800080U, kBases | kSignBits));
}

// Converts the E4M3 codes in bytes 0 and 2 to bf16, as their value / 256. Multiplying by 16 lines a code's exponent and
// mantissa up with bf16's, and adding 0x7800 carries its sign from bit 11 to bit 15. The bf16 multiplication by kRebias
// then corrects the exponent's bias and normalises subnormals.
__device__ __forceinline__ uint32_t fp8_pair(uint32_t codes) {
  constexpr uint32_t kRebias = 0x77807780U;  // 2^120 / kFp8Divisor
  return multiply_add_pairs(((codes & 0x00ff00ffU) * 16 + 0x78007800U) & 0x87f087f0U, kRebias, kSignBits);
}

__device__ __forceinline__ float widen_scale(uint16_t bits, const MatrixFormat& format) {
  return format.bf16_scales ? widen_pair(bits).x : __half2float(__ushort_as_half(bits));
}

// The scales and zero points of one quantization group for a thread's four outputs, as they are stored.
struct PackedGroup {
  uint2 scales;
  uint32_t zeros;
};

// One quantization group's scales and zero points for a thread's four output channels, unpacked.
struct Group {
  float scales[4];
  uint32_t zeros[4];  // int4: the integer zero point; int8: the negated zero point, as two copies in bf16
};

// A thread's share of the stored weights for 32 inputs (a slab): eight inputs of four outputs. Each output's eight
// weights fill one 32-bit word in int4, two words in 8 bits and four in bf16.
template <typename StageT>
struct PackedSlab {
  Pack<uint32_t, 4> words[StageT::kWordsPerEight];
};

// A thread's dequantized weights for 32 inputs. pairs[o][i] holds output o's 16-bit weights for the thread's inputs 2i
// and 2i + 1.
struct SlabWeights {
  uint32_t pairs[4][4];
};

// The part of reading a pipeline stage that all weight formats share: the stage's address, and the activations. A
// derived class sets `row_scales_` and `inputs_`.
template <typename StageT>
class StageReader {
 public:
  __device__ void move_to(int stage) { stage_ = stage; }

  // The thread's int8 activations for StageT::kInt8Slabs slabs from `slab` on: eight of each slab's 32 inputs.
  [[nodiscard]] __device__ __forceinline__ Pack<uint2, StageT::kInt8Slabs> int8_inputs(int row_tile, int slab) const {
    return load_as<Pack<uint2, StageT::kInt8Slabs>>(at(inputs_[0]) +
                                                    (row_tile * StageT::kSlabs + slab) * kTileRows * kSlabInputs);
  }

  // The activation scales of the thread's two rows in the 8-row tile `row_tile`. In int8, Scales is four floats, the
  // last two for the next tile, and `index` is the quantization group within the stage. In fp16, `index` is 0.
  template <typename Scales = Pack<float, 4>>
  [[nodiscard]] __device__ __forceinline__ Scales row_scales(int row_tile, int index) const {
    return load_as<Scales>(at(row_scales_) + (index * StageT::kRows + row_tile * kTileRows) * 4);
  }

 protected:
  // Turns `place`, a shared-memory address in pipeline stage 0, into a pointer to the same place in the current stage.
  [[nodiscard]] __device__ const std::byte* at(int place) const { return shared_pointer(stage_ + place); }

  int stage_ = 0;  // the current pipeline stage's offset in shared memory
  // The shared-memory addresses of this thread's first reads from pipeline stage 0.
  int row_scales_ = 0;
  int inputs_[2] = {};  // the activations of even and of odd 32-input slabs, which are swizzled differently
};

template <typename StageT>
class Operands : public StageReader<StageT> {
  using Reader = StageReader<StageT>;
  using Reader::at, Reader::inputs_, Reader::row_scales_;

 public:
  __device__ explicit Operands(const MatrixFormat& format) : format_(format) {
    // The fused kernel's arguments are indexed at run time, which makes them slow to read in every step. So kept()
    // holds these two flags in registers.
    if constexpr (StageT::kFused) format_.bf16_scales = kept(format.bf16_scales ? 1 : 0) != 0;
    if constexpr (StageT::kFused && StageT::kMayHaveZeros) format_.has_zeros = kept(format.has_zeros ? 1 : 0) != 0;
    const Lane lane;
    const int ring = ring_address();
    const int tile = ring + lane.strip * StageT::kTileBytes;
    codes_ = kept(tile + StageT::codes_offset(lane.quarter * StageT::kWordsPerEight, lane.column));
    scales_ = kept(tile + kTileCodeBytes + lane.column * 8);
    zeros_ = kept(tile + StageT::kZerosOffset + lane.column * kZerosBytes);
    row_scales_ = kept(ring + StageT::row_scale_offset(2 * lane.quarter));
    if constexpr (StageT::kInt8Rows) {
      inputs_[0] = kept(ring + StageT::kRowsOffset + (4 * lane.line + lane.quarter) * 8 * StageT::kInt8Slabs);
    } else {
      inputs_[0] = kept(ring + StageT::row_offset(lane.line, lane.quarter));
      inputs_[1] = kept(ring + StageT::row_offset(lane.line, 4 + lane.quarter));
    }
  }

  [[nodiscard]] __device__ __forceinline__ PackedGroup group(int index) const {
    return {load_as<uint2>(at(scales_) + index * kStripOutputs * 2),
            StageT::kMayHaveZeros && format_.has_zeros
                ? load_as<Zeros>(at(zeros_) + index * (kStripOutputs / 4 * kZerosBytes))
            : kIsInt4 ? kSymmetricInt4Zero * 0x1111U
                      : 0};
  }

  [[nodiscard]] __device__ __forceinline__ Group unpack(const PackedGroup& packed) const {
    const uint32_t zeros = StageT::kMayHaveZeros ? packed.zeros : kSymmetricInt4Zero * 0x1111U;
    Group group{};
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      const auto scale = static_cast<uint16_t>((output < 2 ? packed.scales.x : packed.scales.y) >> (output % 2 * 16));
      group.scales[output] = widen_scale(scale, format_);
      if constexpr (kIsInt4) {
        group.zeros[output] = zeros >> (4 * output) & 0xfU;
      } else if constexpr (StageT::kMayHaveZeros) {
        group.zeros[output] = int8_pair((zeros >> (8 * output) & 0xffU) * 0x10001U) ^ kSignBits;
      }
    }
    return group;
  }

  [[nodiscard]] __device__ __forceinline__ PackedSlab<StageT> slab(int index) const {
    PackedSlab<StageT> packed;
#pragma unroll
    for (int word = 0; word < StageT::kWordsPerEight; ++word) {
      packed.words[word] =
          load_as<Pack<uint32_t, 4>>(at(codes_) + (4 * index * StageT::kWordsPerEight + word) * StageT::kWordRowBytes);
    }
    return packed;
  }

  [[nodiscard]] __device__ __forceinline__ static SlabWeights dequantize(const PackedSlab<StageT>& packed,
                                                                         const Group& group) {
    constexpr int kWordPairs = 4 / StageT::kWordsPerEight;
    SlabWeights weights;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int output = i / 4;
      const int pair = i % 4;
      weights.pairs[output][pair] =
          dequantize_pair(packed.words[pair / kWordPairs].at[output],
                          code_shift(4 * StageT::kWordsPerEight, pair % kWordPairs * 2), group.zeros[output]);
    }
    return weights;
  }

  [[nodiscard]] __device__ __forceinline__ uint4 inputs(int row_tile, int slab) const {
    return load_as<uint4>(at(slab % 2 == 0 ? inputs_[0] : inputs_[1]) + slab / 2 * 8 * kChunkBytes +
                          row_tile * kTileRows * StageT::kRowBytes);
  }

 private:
  static constexpr bool kIsInt4 = StageT::kCodec == Codec::kInt4;
  using Zeros = std::conditional_t<kIsInt4, uint16_t, uint32_t>;  // the zero points of four outputs
  static constexpr int kZerosBytes = sizeof(Zeros);

  // The two weights whose codes start at bit `shift` of each half of `word`.
  __device__ __forceinline__ static uint32_t dequantize_pair(uint32_t word, int shift, uint32_t zero) {
    const uint32_t codes = word >> (shift / 8 * 8);
    if constexpr (StageT::kArithmetic == Arithmetic::kFp16) {
      return int4_fp16_pair(codes, shift % 8 != 0, zero);
    } else if constexpr (kIsInt4) {
      constexpr uint32_t kSymmetricOffset = 0xbe00be00U;  // -8 / kBf16LevelDivisor
      const uint32_t offset =
          StageT::kMayHaveZeros ? multiply_add_pairs(zero * 0x10001U, 0xff00ff00U, kSignBits) : kSymmetricOffset;
      return int4_bf16_pair(codes, shift % 8 != 0, offset);
    } else if constexpr (StageT::kCodec == Codec::kInt8) {
      return StageT::kMayHaveZeros ? add_pairs(int8_pair(codes), zero) : int8_pair(codes);
    } else if constexpr (StageT::kCodec == Codec::kFp8) {
      return fp8_pair(codes);
    } else {
      static_assert(StageT::kCodec == Codec::kBf16, "this codec has no dequantization");
      return codes;
    }
  }

  MatrixFormat format_;
  // The shared-memory addresses of this thread's first reads from pipeline stage 0.
  int codes_ = 0;
  int scales_ = 0;
  int zeros_ = 0;
};

}  // namespace ampflash::cuda
