// Quantizes the activations to int8 before a W4A8 matmul, as kernels/int8_rows.h defines.
//
// The output is stored tile by tile, exactly as the matmul wants it in shared memory: each tile's int8 values in the
// order in which lanes read them, then its scales. Inputs past a row's end are zero. Padding rows are left unwritten.
#pragma once

#include "kernels/cuda/linear/ggml_stage.cuh"
#include "kernels/cuda/linear/magnitudes.cuh"
#include "kernels/int8_rows.h"

namespace ampflash::cuda {

template <typename StageT>
inline constexpr int kInt8RowsBytes = StageT::kBytes - StageT::kRowsOffset;

inline constexpr int kWarpInputs = 8 * kWarpSize;  // a warp quantizes this many inputs of a row, eight in each lane

// Quantizes eight bf16 inputs to int8. The result's first word holds the four that multiply the low nibbles of a word
// of int4 weights, and its second word the four that multiply the high nibbles.
__device__ __forceinline__ uint2 int8_codes(uint4 pairs, float scale) {
  // Quantizes like int8_code(), but with a reciprocal and one correction step instead of a division, at a third of the
  // cost. The result is identical for all bf16 inputs.
  const float inverse = __frcp_rn(scale);
  const auto code = [=](float value) {
    const float rough = value * inverse;
    return __float_as_uint(fmaf(fmaf(-rough, scale, value), inverse, rough) + kIntegerShift);
  };
  const auto of = [=](uint32_t first, uint32_t second) {
    const float2 a = widen_pair(first);
    const float2 b = widen_pair(second);
    return __byte_perm(__byte_perm(code(a.x), code(b.x), 0x40), __byte_perm(code(a.y), code(b.y), 0x40), 0x5410);
  };
  return {of(pairs.x, pairs.z), of(pairs.y, pairs.w)};
}

// Loads activations `input` to `input` + 7 of `row`, or zeros if they lie past the row's end.
__device__ __forceinline__ uint4 load_inputs(const LinearArgs& args, int row, int input) {
  return input < args.weights.inputs ? load_as<uint4>(args.x + row * args.x_stride + input) : uint4{};
}

// Loads the eight activations of `row` that this thread quantizes. Normally they are `input` to `input` + 7. For ggml's
// tiles, four threads share an aligned block of 32 inputs, and thread q = input % 32 / 8 takes the block's pairs that
// start at 2q, 2q + 8, 2q + 16 and 2q + 24.
template <typename StageT>
__device__ __forceinline__ uint4 load_own_inputs(const LinearArgs& args, int row, int input) {
  if constexpr (HoldsGgml<StageT>) {
    const auto pair = [&](int eight) {
      const int first = (input & -kSlabInputs) + 8 * eight + (input & (kSlabInputs - 1)) / 4;
      return first < args.weights.inputs ? load_as<uint32_t>(args.x + row * args.x_stride + first) : 0;
    };
    return {pair(0), pair(2), pair(1), pair(3)};  // int8_codes() puts the first and third of these in one word
  } else {
    return load_inputs(args, row, input);
  }
}

template <typename StageT>
__device__ __forceinline__ std::byte* int8_stage(std::byte* quantized, int steps, unsigned row, unsigned input) {
  return quantized + (row / StageT::kRows * steps + input / StageT::kInputs) * kInt8RowsBytes<StageT>;
}

template <typename StageT>
__device__ __forceinline__ void store_codes(std::byte* quantized, int steps, unsigned row, unsigned input,
                                            uint2 codes) {
  const unsigned slab = input % StageT::kInputs / kSlabInputs;
  const unsigned reader = row % kTileRows * 4 + input % kSlabInputs / 8;
  const unsigned place =
      StageT::kInt8Slabs == 1 ? slab * kWarpSize + reader : (slab / 2 * kWarpSize + reader) * 2 + slab % 2;
  const unsigned tile = row % StageT::kRows / kTileRows;
  store_as(int8_stage<StageT>(quantized, steps, row, input) + tile * kTileRows * StageT::kRowBytes + place * 8, codes);
}

// Returns the sum of a quantization group's activations after their rounding to int8, encoded by split_in_bf16(). The
// matmul multiplies it by the minimum of ggml's weights in that group. All four lanes that hold the group must call it.
__device__ __forceinline__ uint32_t group_sum(uint2 codes, float scale) {
  int sum = __dp4a(static_cast<int>(codes.x), 0x01010101, __dp4a(static_cast<int>(codes.y), 0x01010101, 0));
  const uint32_t lanes = 0xfU << (threadIdx.x % kWarpSize / 4 * 4);
  sum += __shfl_xor_sync(lanes, sum, 1);
  sum += __shfl_xor_sync(lanes, sum, 2);
  return split_in_bf16(static_cast<float>(sum) * scale);
}

template <typename StageT>
__device__ __forceinline__ void store_group_sum(std::byte* stage, unsigned row, unsigned input, uint32_t sum) {
  const unsigned index = row % StageT::kRows * StageT::kSlabs + input % StageT::kInputs / kSlabInputs;
  store_as(stage + (StageT::kRowSumsOffset - StageT::kRowsOffset) + 4 * index, sum);
}

// Quantizes eight inputs, and writes their int8 values and their quantization group's scale. The whole warp must call
// it, with `input` rising by 8 from each lane to the next.
template <typename StageT>
__device__ __forceinline__ void store_int8(std::byte* quantized, int steps, unsigned row, unsigned input, uint4 pairs) {
  const float scale = int8_scale(warp_reduce<StageT::kGroupSize / 8>(greatest_magnitude(pairs), Max{}));
  if (static_cast<int>(input) >= steps * StageT::kInputs) return;
  const uint2 codes = int8_codes(pairs, scale);
  store_codes<StageT>(quantized, steps, row, input, codes);
  if constexpr (HoldsGgml<StageT>) {
    if constexpr (StageT::kMayAddMinimums)
      store_group_sum<StageT>(int8_stage<StageT>(quantized, steps, row, input), row, input, group_sum(codes, scale));
  }
  if (input % StageT::kGroupSize != 0) return;
  const unsigned group = input % StageT::kInputs / StageT::kGroupSize;
  const unsigned place =
      StageT::row_scale_offset(row % StageT::kRows) - StageT::kRowsOffset + group * StageT::kRows * 4;
  store_as(int8_stage<StageT>(quantized, steps, row, input) + place, scale);
}

// A block takes kTileRows rows, one for each warp. A warp quantizes 2 * kWarpInputs inputs.
template <typename StageT>
__global__ void __launch_bounds__(kTileRows* kWarpSize) int8_rows_kernel(LinearArgs args, std::byte* quantized) {
  const auto row = static_cast<int>(blockIdx.y * kTileRows + threadIdx.x / kWarpSize);
  const auto input = static_cast<int>(blockIdx.x * 2 * kWarpInputs + threadIdx.x % kWarpSize * 8);
  if (row >= args.rows) return;
  const uint4 first = load_own_inputs<StageT>(args, row, input);
  const uint4 second = load_own_inputs<StageT>(args, row, input + kWarpInputs);
  const int steps = ceil_div(args.weights.inputs, StageT::kInputs);
  store_int8<StageT>(quantized, steps, row, input, first);
  store_int8<StageT>(quantized, steps, row, input + kWarpInputs, second);
}

}  // namespace ampflash::cuda
