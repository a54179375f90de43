// Reads a pipeline stage of weights in ggml's block types from shared memory, and decodes them. Each stored code stands
// for an integer "level", and a weight is scale * level + minimum. kernels/ggml_tile.h has the layout.
#pragma once

#include "kernels/cuda/linear/ggml_stage.cuh"
#include "kernels/cuda/linear/operands.cuh"

namespace ampflash::cuda {

using FourWords = Pack<uint32_t, 4>;  // one for each of a thread's outputs

// A thread's share of the stored codes for 32 inputs (a slab). With 4 bits, `first` has the codes and `second` is
// unused. With 5 or 6, `first` has their low four bits and `second` their higher bits. With 8, each has 16 inputs.
struct GgmlWords {
  FourWords first;
  FourWords second;
};

// A thread's weights for 32 inputs, each as an unsigned byte that equals its level + Operands::bias(). at[h][o] is for
// output o. With n = 16 * h + 2 * Lane::quarter, its bytes 0 and 2 are for inputs n and n + 1, and its bytes 1 and 3
// for inputs n + 8 and n + 9.
struct LevelBytes {
  uint32_t at[2][4];
};

// The scales and minimums of a thread's four outputs, for one of the tile's quantization groups. Four neighbouring
// threads have the same outputs. The one with Lane::quarter = q decodes group q, or group q / 2 with 8-bit codes.
struct OwnGroups {
  float scales[4];
  float minimums[4];
};

// Returns `own` of the thread that decoded quantization group `group` for this thread's outputs.
template <typename T>
__device__ __forceinline__ T from_group(T own, int group) {
  return __shfl_sync(kAllLanes, own, group, 4);
}

__device__ __forceinline__ uint32_t even_bytes(uint32_t bytes) { return bytes & 0x00ff00ffU; }
__device__ __forceinline__ uint32_t odd_bytes(uint32_t bytes) { return __byte_perm(bytes, 0, 0x4341); }

// Maps IQ4's 4-bit codes to their 16 levels. The byte-permute instruction (prmt) can look up only eight bytes, so there
// are two tables: the positive levels (codes 8 to 15), and the magnitudes of the negative ones (codes 0 to 7). A code
// is looked up in both, and its level is the first result minus the second.
class Iq4Table {
 public:
  // Returns one byte, 128 + level, for each of the four 4-bit codes in the low 16 bits of `codes`.
  [[nodiscard]] __device__ __forceinline__ uint32_t bytes(uint32_t codes) const {
    // Given a 4-bit index of 8 or more, prmt returns a byte's sign, which is 0 throughout both tables. So the table
    // that lacks a code gives 0. The XOR turns codes 8 to 15 into indices 0 to 7, and the other way round.
    return 0x80808080U + look_up(first_positive_, kIq4PositiveLevels >> 32, codes ^ 0x8888U) -
           look_up(first_negated_, kNegated >> 32, codes);
  }

  // Only one of a table's two words can be an immediate operand of prmt. This holds the other in a register, so that
  // the compiler does not reload it for each use.
  __device__ void keep_in_registers() {
    first_positive_ = kept(first_positive_);
    first_negated_ = kept(first_negated_);
  }

 private:
  static constexpr uint64_t kNegated = ~kIq4NegativeLevels + 0x0101010101010101;

  __device__ __forceinline__ static uint32_t look_up(int first, uint32_t second, uint32_t selectors) {
    asm("prmt.b32 %0, %1, %2, %0;" : "+r"(selectors) : "r"(first), "r"(second));
    return selectors;
  }

  int first_positive_ = static_cast<int>(kIq4PositiveLevels);
  int first_negated_ = static_cast<int>(kNegated);
};

template <HoldsGgml StageT>
class Operands<StageT> : public StageReader<StageT> {
  using Reader = StageReader<StageT>;
  using Reader::at, Reader::inputs_, Reader::row_scales_, Reader::stage_;

 public:
  __device__ explicit Operands(const MatrixFormat& format) : format_(StageT::known(format)) {
    if constexpr (StageT::kSmallest.has_table && !StageT::kTall) table_.keep_in_registers();
    const Lane lane;
    const auto in_warp = static_cast<int>(threadIdx.x % kWarpSize);
    const auto in_strip = static_cast<int>(threadIdx.x % kStripThreads);
    const int ring = ring_address();
    const int tile = ring + (StageT::kStrips == 1 ? 0 : lane.strip * StageT::kTileBytes);
    codes_ = kept(tile + in_strip * kChunkBytes);
    scales_ =
        kept(tile + format_.scales_offset() + (format_.two_levels ? lane.column : in_strip * format_.groups() / 4) * 8);
    factors_ = kept(tile + format_.factors_offset() + in_strip * 4);
    if constexpr (StageT::kLargest.has_minimums)
      minimum_factors_ = kept(tile + format_.minimum_factors_offset() + in_strip * 2);
    if constexpr (StageT::kMayAddMinimums) row_sums_ = kept(ring + StageT::kRowSumsOffset + in_warp * 4);
    if constexpr (StageT::kArithmetic == Arithmetic::kInt8)
      row_scales_ = kept(ring + StageT::row_scale_offset(2 * lane.quarter));
    if constexpr (StageT::kInt8Rows) {
      inputs_[0] = kept(ring + StageT::kRowsOffset + in_warp * 8 * StageT::kInt8Slabs);
    } else {
      inputs_[0] = kept(ring + StageT::row_offset(in_warp % 8, in_warp / 8));
      inputs_[1] = kept(ring + StageT::row_offset(in_warp % 8, 4 + in_warp / 8));
    }
  }

  [[nodiscard]] __device__ const GgmlFormat& format() const { return format_; }
  [[nodiscard]] __device__ int bias() const { return format_.has_table ? 128 : format_.zero(); }

  // Reads the codes of slab `index` into slabs[index]. The slabs must be read in order.
  __device__ __forceinline__ void read(GgmlWords (&slabs)[StageT::kSlabs], int index) const {
    const auto plane = [&](int which) { return load_as<FourWords>(at(codes_) + which * GgmlFormat::kPlaneBytes); };
    if constexpr (StageT::kWide) {
      const bool in_bytes = format_.bits == 8;
      slabs[index] = {plane(in_bytes ? 2 * index : index),
                      StageT::kHasOneFormat && index > 0 ? slabs[0].second : plane(in_bytes ? 2 * index + 1 : 2)};
    } else {
      slabs[index] = {plane(index), index > 0 && !StageT::kTall ? slabs[index - 1].second : plane(StageT::kSlabs)};
    }
  }

  [[nodiscard]] __device__ __forceinline__ LevelBytes decode(const GgmlWords& slab, int index) const {
    LevelBytes bytes;
    const auto fill = [&](const auto& word_of) {
#pragma unroll
      for (int i = 0; i < 8; ++i) bytes.at[i / 4][i % 4] = word_of(i / 4, slab.first.at[i % 4], slab.second.at[i % 4]);
    };
    if (StageT::kWide && format_.bits == 8) {
      fill([](int half, uint32_t first, uint32_t second) { return half == 0 ? first : second; });
    } else if (StageT::kWide || format_.bits == 5) {
      fill([index](int half, uint32_t low, uint32_t high) {
        const int shift = (2 * index + half) * (StageT::kWide ? 2 : 1) - 4;
        return mask_into(shift < 0 ? high << -shift : high >> shift, StageT::kWide ? 0x30303030U : 0x10101010U,
                         low >> (4 * half) & 0x0f0f0f0fU);
      });
    } else if (format_.has_table) {
      fill([this](int half, uint32_t codes, uint32_t) { return table_.bytes(codes >> (16 * half)); });
    } else {
      fill([](int half, uint32_t codes, uint32_t) { return codes >> (4 * half) & 0x0f0f0f0fU; });
    }
    return bytes;
  }

  [[nodiscard]] __device__ __forceinline__ OwnGroups groups() const {
    const auto halves_at = [&](int offset, float (&values)[4]) {
      const auto halves = load_as<Pack<__half, 4>>(at(scales_) + offset);
#pragma unroll
      for (int output = 0; output < 4; ++output) values[output] = __half2float(halves.at[output]);
    };
    const auto multiply = [](float (&values)[4], uint32_t factors) {
#pragma unroll
      for (int output = 0; output < 4; ++output)
        values[output] *= static_cast<float>(static_cast<int8_t>(factors >> (8 * output)));
    };
    // The distance in bytes from the scales to the minimums, which is the same in all formats with `two_levels`.
    constexpr int kToMinimums = kQ4K.minimums_offset() - kQ4K.scales_offset();
    OwnGroups own{};
    halves_at(0, own.scales);
    if (format_.has_minimums) halves_at(format_.two_levels ? kToMinimums : kStripOutputs * 4 * 2, own.minimums);
    if (!format_.two_levels) return own;
    const auto factors = load_as<uint32_t>(at(factors_));
    multiply(own.scales, format_.has_minimums ? factors & 0x3f3f3f3fU : factors);
    if (format_.has_minimums) {
      const uint32_t nibbles = load_as<uint16_t>(at(minimum_factors_));
      multiply(own.minimums, mask_into(factors >> 2, 0x30303030U, (nibbles | nibbles << 12) & 0x0f0f0f0fU));
    }
    return own;
  }

  // The thread's bf16 activations. Word i holds the slab's inputs n and n + 1, for n = 8 * i + 2 * (lane % 4).
  [[nodiscard]] __device__ __forceinline__ FourWords inputs(int row_tile, int slab) const {
    FourWords pairs;
    load_matrices(pairs.at, stage_ + (slab % 2 == 0 ? inputs_[0] : inputs_[1]) + slab / 2 * 8 * kChunkBytes +
                                row_tile * kTileRows * StageT::kRowBytes);
    return pairs;
  }

  // One row's activations summed over one quantization group, as a high and a low bf16 value (split_in_bf16()). A
  // thread gets the row tile's row lane / 4, and group lane % 4.
  [[nodiscard]] __device__ __forceinline__ uint32_t row_sum(int row_tile) const {
    return load_as<uint32_t>(at(row_sums_) + row_tile * kWarpSize * 4);
  }

 private:
  GgmlFormat format_;
  Iq4Table table_;
  // The shared-memory addresses of this thread's first reads from pipeline stage 0.
  int codes_ = 0;
  int scales_ = 0;
  int factors_ = 0;
  int minimum_factors_ = 0;
  int row_sums_ = 0;
};

}  // namespace ampflash::cuda
