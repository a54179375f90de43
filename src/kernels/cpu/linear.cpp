// The CPU matmul (GEMM). A task computes one band (64 output channels) for up to kTaskRows rows. It dequantizes the
// weights one tile at a time; kernels/matrix.h describes the tiles.
#include <algorithm>
#include <array>
#include <span>
#include <vector>

#include "kernels/activations.h"
#include "kernels/cpu/linear_ggml.h"
#include "kernels/cpu/linear_int8.h"
#include "kernels/cpu/linear_per_token.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/vectorised.h"
#include "kernels/int8_rows.h"
#include "kernels/matrix_parts.h"

namespace ampflash::cpu {
namespace {

constexpr int kTaskRows = 128;

using Bytes = int8_t __attribute__((vector_size(kLanes)));
using BandWeights = std::array<Band, MatrixFormat{Codec::kInt4}.tile_inputs()>;

[[gnu::always_inline]] inline void widen_bf16(const std::byte* tile, int first_output, BandWeights& weights) {
  for (int word_row = 0; word_row < kTileWordRows; ++word_row) {
    for (int vector = 0; vector < kBandVectors; ++vector) {
      const Words words = load_words(tile, word_row, first_output + vector * kLanes);
      weights[2 * word_row].at[vector] = std::bit_cast<Floats>(words << 16);
      weights[2 * word_row + 1].at[vector] = std::bit_cast<Floats>(words & 0xffff0000U);
    }
  }
}

[[gnu::always_inline]] inline void dequantize_int8(const std::byte* tile, const MatrixFormat& format, int first_output,
                                                   BandWeights& weights) {
  const int group_words = format.group_size / 4;
  for (int group = 0; group < format.groups(); ++group) {
    for (int vector = 0; vector < kBandVectors; ++vector) {
      const int output = first_output + vector * kLanes;
      const int index = group * kStripOutputs + output;
      const Floats scales = load_scales(tile, format, index);
      const Integers zeros = format.has_zeros
                                 ? __builtin_convertvector(load<Bytes>(tile + format.zeros_offset() + index), Integers)
                                 : Integers{};
      for (int word_row = group * group_words; word_row < (group + 1) * group_words; ++word_row) {
        const Words words = load_words(tile, word_row, output);
#pragma GCC unroll 4
        for (int input = 0; input < 4; ++input) {
          const Integers codes = std::bit_cast<Integers>(words << (24 - code_shift(8, input))) >> 24;
          weights[4 * word_row + input].at[vector] = __builtin_convertvector(codes - zeros, Floats) * scales;
        }
      }
    }
  }
}

// Decodes E4M3 with integer operations. The usual shift and multiply would go through subnormal floats, which are slow.
[[gnu::always_inline]] inline void dequantize_fp8(const std::byte* tile, const MatrixFormat& format, int first_output,
                                                  BandWeights& weights) {
  for (int vector = 0; vector < kBandVectors; ++vector) {
    const int output = first_output + vector * kLanes;
    const Floats scales = load_scales(tile, format, output) * (0x1p-9F / kFp8Divisor);
    for (int word_row = 0; word_row < kTileWordRows; ++word_row) {
      const Words words = load_words(tile, word_row, output);
#pragma GCC unroll 4
      for (int input = 0; input < 4; ++input) {
        const Integers codes = std::bit_cast<Integers>(words << (24 - code_shift(8, input))) >> 24;
        const Integers exponents = codes >> 3 & 15;
        const Integers steps = exponents == 0 ? codes & 7 : ((codes & 7) | 8) << exponents >> 1;
        weights[4 * word_row + input].at[vector] = __builtin_convertvector(codes < 0 ? -steps : steps, Floats) * scales;
      }
    }
  }
}

[[gnu::always_inline]] inline void dequantize_int4(const std::byte* tile, const MatrixFormat& format, int first_output,
                                                   BandWeights& weights) {
  const int group_words = format.group_size / 8;
  for (int group = 0; group < format.groups(); ++group) {
    for (int vector = 0; vector < kBandVectors; ++vector) {
      const int output = first_output + vector * kLanes;
      const int index = group * kStripOutputs + output;
      const Floats scales = load_scales(tile, format, index);
      const Words zeros = load_zeros(tile, format, index);
      for (int word_row = group * group_words; word_row < (group + 1) * group_words; ++word_row) {
        const Words words = load_words(tile, word_row, output);
#pragma GCC unroll 8
        for (int input = 0; input < 8; ++input) {
          const auto centred = std::bit_cast<Integers>((words >> code_shift(4, input) & 15) - zeros);
          weights[8 * word_row + input].at[vector] = __builtin_convertvector(centred, Floats) * scales;
        }
      }
    }
  }
}

// Adds each row's products for one band of outputs to `sums`. `factors` is null, except for per-token int8 with ggml's
// types. There it holds, for each output, the factor with which that output's weights are requantized to int8.
AMPFLASH_VECTORISED void multiply_band(const Matrix& matrix, int first_output, const float* factors, const float* x,
                                       int rows, Band* sums) {
  BandWeights weights;
  const int tile_inputs = matrix.format.tile_inputs();
  for (int step = 0; step < matrix.steps(); ++step) {
    const std::byte* tile = matrix.tile(first_output / kStripOutputs, step);
    const int column = first_output % kStripOutputs;
    switch (matrix.format.codec) {
      case Codec::kInt4:
        dequantize_int4(tile, matrix.format, column, weights);
        break;
      case Codec::kInt8:
        dequantize_int8(tile, matrix.format, column, weights);
        break;
      case Codec::kFp8:
        dequantize_fp8(tile, matrix.format, column, weights);
        break;
      case Codec::kBf16:
        widen_bf16(tile, column, weights);
        break;
      case Codec::kGgml:
        dequantize_ggml(tile, matrix.format.ggml, column, factors, weights.data());
        break;
    }
    const int inputs = std::min(tile_inputs, matrix.inputs - step * tile_inputs);
    for (int64_t row = 0; row < rows; ++row) {
      const float* values = x + row * matrix.inputs + int64_t{step} * tile_inputs;
      Band sum = sums[row];
      for (int input = 0; input < inputs; ++input) {
#pragma GCC unroll 8
        for (int vector = 0; vector < kBandVectors; ++vector)
          sum.at[vector] += weights[input].at[vector] * values[input];
      }
      sums[row] = sum;
    }
  }
}

void store_band(const LinearArgs& args, int64_t row, int first_output, const Band& band) {
  const auto sums = std::bit_cast<std::array<float, kBandOutputs>>(band);
  const int count = std::min(kBandOutputs, args.weights.outputs - first_output);
  const int64_t first = row * args.out_stride;
  switch (args.epilogue) {
    case Epilogue::kFloat:
      std::copy_n(sums.begin(), count, static_cast<float*>(args.out) + first + first_output);
      return;
    case Epilogue::kBf16:
      std::transform(sums.begin(), sums.begin() + count, static_cast<Bf16*>(args.out) + first + first_output, to_bf16);
      return;
    case Epilogue::kGatedGelu:
    case Epilogue::kGatedSilu:
      break;
  }
  if (args.out_holds != OutHolds::kNothing) {
    Bf16* held = static_cast<Bf16*>(args.out) + first + first_output;
    for (int i = 0; i < count; ++i) {
      held[i] = to_bf16(args.out_holds == OutHolds::kGate ? gated(args.epilogue, to_float(held[i]), sums[i])
                                                          : gated(args.epilogue, sums[i], to_float(held[i])));
    }
    return;
  }
  Bf16* out = static_cast<Bf16*>(args.out) + first + first_output / 2;
  for (int i = 0; i < count; i += 2) out[i / 2] = to_bf16(gated(args.epilogue, sums[i], sums[i + 1]));
}

// Computes the matmul's output channels in parallel, kBandOutputs (a band) at a time. multiply(first_output, sums) must
// add the band's results for row `first_row + i` to sums[i].
template <typename Multiply>
void for_each_band(const LinearArgs& args, int first_row, int rows, ThreadPool& threads, const Multiply& multiply) {
  threads.for_each(ceil_div(args.weights.outputs, kBandOutputs), [&](int64_t band) {
    const int first_output = static_cast<int>(band) * kBandOutputs;
    std::array<Band, kTaskRows> sums;
    std::fill_n(sums.begin(), rows, Band{});
    multiply(first_output, sums.data());
    for (int row = 0; row < rows; ++row) store_band(args, first_row + row, first_output, sums[row]);
  });
}

// Quantizes activations to int8 and back to float, in place. Each run of `group_size` activations shares one scale.
void round_to_int8(std::span<float> row, size_t group_size) {
  for (size_t first = 0; first < row.size(); first += group_size) {
    const std::span group = row.subspan(first, std::min(group_size, row.size() - first));
    uint16_t peak = 0;
    for (const float value : group) peak = std::max<uint16_t>(peak, to_bf16(value).bits & 0x7fffU);
    const float scale = int8_scale(peak);
    for (float& value : group) value = static_cast<float>(static_cast<int8_t>(int8_code(value, scale))) * scale;
  }
}

void multiply_one_format(const LinearArgs& args, ThreadPool& threads) {
  const Arithmetic arithmetic = args.effective_arithmetic();
  const bool is_per_token = arithmetic == Arithmetic::kInt8PerToken;
  const int64_t inputs = args.weights.tiled_inputs();
  const int32_t* order = args.weights.order;
  std::vector<float> x;
  for (int first_row = 0; first_row < args.rows; first_row += kTaskRows) {
    const int rows = std::min(kTaskRows, args.rows - first_row);
    const Bf16* first = args.x + first_row * args.x_stride;
    const auto multiply = [&](const auto& rounded) {
      for_each_band(args, first_row, rows, threads,
                    [&](int output, Band* sums) { rounded.multiply_band(output, sums); });
    };
    // The CPU has integer kernels only for int4 weights. With ggml's types, int8 arithmetic is simulated below, by
    // multiplying floats that hold the rounded values.
    switch (args.weights.format.codec == Codec::kInt4 ? arithmetic : Arithmetic::kBf16) {
      case Arithmetic::kInt8:
        multiply(Int8Rows(first, args.x_stride, rows, args.weights, threads));
        continue;
      case Arithmetic::kInt8PerToken:
        multiply(PerTokenRows(first, args.x_stride, rows, args.weights));
        continue;
      case Arithmetic::kBf16:
      case Arithmetic::kFp16:
        break;
    }
    x.resize(rows * inputs);
    for (int row = 0; row < rows; ++row) {
      const Bf16* source = first + row * args.x_stride;
      const auto destination = x.begin() + row * inputs;
      if (order == nullptr) {
        std::transform(source, source + inputs, destination, [](Bf16 value) { return to_float(value); });
      } else {
        std::transform(order, order + inputs, destination,
                       [source](int32_t input) { return input == kNoInput ? 0 : to_float(source[input]); });
      }
      if (arithmetic == Arithmetic::kInt8 || is_per_token)
        round_to_int8({destination, destination + inputs}, is_per_token ? inputs : GgmlFormat::kInt8GroupSize);
    }
    for_each_band(args, first_row, rows, threads, [&](int output, Band* sums) {
      const std::vector<float> factors =
          is_per_token ? ggml_multiplier_factors(args.weights, output) : std::vector<float>{};
      multiply_band(args.weights.without_order(), output, is_per_token ? factors.data() : nullptr, x.data(), rows,
                    sums);
    });
  }
}

}  // namespace

void linear(const LinearArgs& args, ThreadPool& threads) {
  if (args.weights.part_count == 0) multiply_one_format(args, threads);
  for (const LinearArgs& part : split_by_part(args)) multiply_one_format(part, threads);
}

}  // namespace ampflash::cpu
