// The CUDA side of Arithmetic::kInt8PerToken: an int8 matmul with one scale for each token and one for each output
// channel. The weights are requantized to int8 as they are read. kernels/int8_per_token.h gives the formulas.
#pragma once

#include "kernels/cuda/linear/int8_rows.cuh"
#include "kernels/cuda/linear/operands.cuh"
#include "kernels/cuda/linear/stream_k.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/int8_per_token.h"

namespace ampflash::cuda {

// The scales of a per-token int8 matmul. Both arrays are padded to whole output tiles, so the kernel reads them without
// bounds checks.
struct PerTokenScales {
  float* of_rows = nullptr;
  float* multiplier_factors = nullptr;  // one for each output channel; see multiplier_factor()
};

inline constexpr int kPerTokenThreads = 256;

// Computes, for each of a strip's 128 output channels, the factor with which its int4 weights are requantized to int8.
// The factor depends on the channel's largest weight. To find that, a thread scans the scales of eight channels in
// every 16th quantization group.
template <typename StageT>
  requires(!HoldsGgml<StageT>)
__device__ __forceinline__ void find_multiplier_factors(const Matrix& weights, int strip, float* factors) {
  constexpr int kGroupThreads = kStripOutputs / 8;
  constexpr int kGroupsAtOnce = kPerTokenThreads / kGroupThreads;
  constexpr int kLoadsAtOnce = 3;
  __shared__ Pack<float, 8> peaks[kGroupsAtOnce][kGroupThreads];
  const auto first_group = static_cast<int>(threadIdx.x / kGroupThreads);
  const auto column = static_cast<int>(threadIdx.x % kGroupThreads);
  const int groups = ceil_div(weights.inputs, StageT::kGroupSize);
  const int tile_bytes = weights.format.has_zeros ? StageT::kTileBytes : StageT::kZerosOffset;
  const std::byte* first_tile = weights.tile(strip, 0);
  Pack<float, 8> own{};
#pragma unroll 1
  for (int first = first_group; first < groups; first += kLoadsAtOnce * kGroupsAtOnce) {
    Pack<uint16_t, 8> scales[kLoadsAtOnce];
    uint32_t zeros[kLoadsAtOnce];
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int group = min(first + i * kGroupsAtOnce, groups - 1);
      const int tile = group / StageT::kGroups * tile_bytes;
      const int index = group % StageT::kGroups * kGroupThreads + column;
      scales[i] = load_as<Pack<uint16_t, 8>>(first_tile + (tile + kTileCodeBytes + 16 * index));
      zeros[i] = StageT::kMayHaveZeros && weights.format.has_zeros
                     ? load_as<uint32_t>(first_tile + (tile + StageT::kZerosOffset + 4 * index))
                     : kSymmetricInt4Zero * 0x11111111U;
    }
#pragma unroll
    for (int i = 0; i < 8 * kLoadsAtOnce; ++i) {
      const auto zero = static_cast<int>(zeros[i / 8] >> (i % 8 * 4) & 15);
      own.at[i % 8] = fmaxf(own.at[i % 8], group_peak(widen_scale(scales[i / 8].at[i % 8], weights.format), zero));
    }
  }
  peaks[first_group][column] = own;
  __syncthreads();
  if (threadIdx.x >= kStripOutputs) return;
  float peak = 0;
#pragma unroll
  for (const auto& of_group : peaks) peak = fmaxf(peak, of_group[threadIdx.x / 8].at[threadIdx.x % 8]);
  factors[strip * kStripOutputs + threadIdx.x] = multiplier_factor(peak);
}

// Computes the same factors for ggml tiles. Two threads share an output channel: one scans the even tiles along K, and
// the other the odd ones.
template <HoldsGgml StageT>
__device__ __forceinline__ void find_multiplier_factors(const Matrix& weights, int strip, float* factors) {
  __shared__ float peaks[kPerTokenThreads];
  const GgmlFormat format = StageT::known(weights.format);
  const auto output = static_cast<int>(threadIdx.x % kStripOutputs);
  const int steps = ceil_div(weights.inputs, StageT::kInputs);
  const int tile_bytes = format.tile_bytes();
  const std::byte* tiles = weights.tiles + int64_t{strip} * steps * tile_bytes;
  float peak = 0;
#pragma unroll 2
  for (auto step = static_cast<int>(threadIdx.x / kStripOutputs); step < steps; step += 2) {
#pragma unroll
    for (int group = 0; group < 4; ++group)
      peak = fmaxf(peak, group_peak(format, ggml_group(format, tiles + step * tile_bytes, output,
                                                       group & (format.groups() - 1))));
  }
  peaks[threadIdx.x] = peak;
  __syncthreads();
  if (threadIdx.x < kStripOutputs)
    factors[strip * kStripOutputs + output] = multiplier_factor(fmaxf(peak, peaks[kStripOutputs + output]));
}

// Prepares a per-token int8 matmul. The first `strips` blocks compute the weights' per-channel factors, which is cheap
// enough to repeat on every call. Each other block quantizes one row of activations.
template <typename StageT>
__global__ void __launch_bounds__(kPerTokenThreads)
    per_token_rows_kernel(LinearArgs args, std::byte* quantized, PerTokenScales scales, int strips) {
  const int row = static_cast<int>(blockIdx.x) - strips;
  if (row < 0) return find_multiplier_factors<StageT>(args.weights, row + strips, scales.multiplier_factors);
  const int steps = ceil_div(args.weights.inputs, StageT::kInputs);
  const int first = static_cast<int>(threadIdx.x) * 8;
  uint32_t peak = 0;
#pragma unroll 4
  for (int input = first; input < args.weights.inputs; input += kPerTokenThreads * 8)
    peak = max(peak, greatest_magnitude(load_as<uint4>(args.x + row * args.x_stride + input)));
  const float scale = int8_scale(block_reduce(peak, Max{}, 0U));
  if (threadIdx.x == 0) scales.of_rows[row] = scale;
#pragma unroll 2
  for (int input = first; input < steps * StageT::kInputs; input += kPerTokenThreads * 8)
    store_codes<StageT>(quantized, steps, row, input, int8_codes(load_own_inputs<StageT>(args, row, input), scale));
}

// The int32 totals of a per-token int8 matmul. Scales are applied only once, in finish(). A derived class fills
// `weights_` and `inputs_`.
template <typename StageT>
class PerTokenTotals {
  static constexpr int kTiles = StageT::kRowTiles;

 public:
  // How many reads a pipeline stage takes. Each covers 64 inputs (two slabs) of 8 rows (one row tile).
  static constexpr int kReads = StageT::kSlabs / 2 * kTiles;

  TileSums sums[StageT::kRowTiles];

  __device__ PerTokenTotals(const PerTokenScales& scales, Job job)
      : factors_(load_as<Pack<float, 4>>(scales.multiplier_factors + StageT::strip_in(job.panel) * kStripOutputs +
                                         4 * Lane().column)) {}

  __device__ __forceinline__ void finish(const PerTokenScales& scales, Job job) {
    const float* of_rows = scales.of_rows + job.row_block * StageT::kRows + 2 * Lane().quarter;
    float steps[4];
#pragma unroll
    for (int output = 0; output < 4; ++output) steps[output] = kMultiplierUnits * fast_inverse(factors_.at[output]);
#pragma unroll
    for (int tile = 0; tile < StageT::kRowTiles; ++tile) {
      const auto row_scales = load_as<Pack<float, 2>>(of_rows + tile * kTileRows);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto total = static_cast<int32_t>(totals_[tile][i / 4][i % 4]);
        sums[tile].at[i / 4][i % 4] = static_cast<float>(total) * steps[i / 2] * row_scales.at[i % 2];
      }
    }
  }

 protected:
  __device__ __forceinline__ void add_part(int index) {
    const int first = index / kTiles * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 inputs = inputs_[index].at[i / 2];
      mma_int8(totals_[index % kTiles][i % 2], weights_[first + i / 2][i % 2], inputs.x, inputs.y);
    }
  }

  Pack<float, 4> factors_;
  Pack<uint2, 2> inputs_[kReads];
  uint32_t weights_[StageT::kSlabs][2][4];

 private:
  uint32_t totals_[StageT::kRowTiles][2][4] = {};
};

// Multiplies pipeline stages in int8, requantizing the int4 weights as it reads them. The interface is described in
// tile_matmul.cuh.
template <typename StageT>
class PerTokenMatmul : public PerTokenTotals<StageT> {
  using Totals = PerTokenTotals<StageT>;
  using Totals::factors_, Totals::inputs_, Totals::weights_;
  static constexpr int kTiles = StageT::kRowTiles;

 public:
  using Totals::Totals;

  __device__ __forceinline__ void read(const Operands<StageT>& stage, int index) {
    const int first = index / kTiles * 2;
    const int tile = index % kTiles;
#pragma unroll
    for (int slab = first; slab < first + 2; ++slab) {
      if (tile == 0 && slab % StageT::kGroupSlabs == 0) groups_[slab] = stage.group(slab / StageT::kGroupSlabs);
      if (tile == 0) slabs_[slab] = stage.slab(slab);
    }
    inputs_[index] = stage.int8_inputs(tile, first);
  }

  __device__ __forceinline__ void multiply(const Operands<StageT>& stage, int index) {
    if (index % kTiles == 0) prepare(stage, index / kTiles * 2);
    this->add_part(index);
  }

 private:
  // Constants for requantizing two int4 weights to int8 with one 32-bit multiply-add: codes * multiplier + bias. Each
  // result is the high byte of a 16-bit half. If the lower half goes negative, it borrows 1 from the upper half. That
  // is harmless: the upper half is odd (an even product plus an odd bias), so only its lowest bit changes.
  struct Folding {
    uint32_t multipliers[4];
    uint32_t biases[4];
  };

  [[nodiscard]] __device__ __forceinline__ Folding folding_of(const Group& group) const {
    Folding folding;
#pragma unroll
    for (int output = 0; output < 4; ++output) {
      folding.multipliers[output] = group_multiplier(group.scales[output], factors_.at[output]);
      folding.biases[output] = (129 - 16 * group.zeros[output] * folding.multipliers[output]) * 0x10001U;
    }
    return folding;
  }

  __device__ __forceinline__ void prepare(const Operands<StageT>& stage, int first) {
#pragma unroll
    for (int slab = first; slab < first + 2; ++slab) {
      if (slab % StageT::kGroupSlabs == 0) folding_ = folding_of(stage.unpack(groups_[slab]));
      requantize(weights_[slab], slabs_[slab].words[0].at, folding_);
    }
  }

  // Requantizes 32 inputs' int4 weights to int8: first each word's low nibbles, then its high ones.
  __device__ __forceinline__ static void requantize(uint32_t (&bytes)[2][4], const uint32_t (&words)[4],
                                                    const Folding& folding) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int output = i / 2;
      const bool high = i % 2 == 1;
      // Both cases compute 16 * code * multiplier + bias. A high nibble, left unshifted, is 16 * code already.
      const auto fold = [&](uint32_t word) {
        return (word & (high ? 0x00f000f0U : 0x000f000fU)) * (folding.multipliers[output] * (high ? 1 : 16)) +
               folding.biases[output];
      };
      bytes[output / 2][i % 2 * 2 + output % 2] = __byte_perm(fold(words[output]), fold(words[output] >> 8), 0x7351);
    }
  }

  PackedGroup groups_[StageT::kSlabs];  // indexed by the group's first slab
  PackedSlab<StageT> slabs_[StageT::kSlabs];
  Folding folding_;
};

}  // namespace ampflash::cuda
