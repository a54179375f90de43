// A task takes a band of outputs. Vectors run across outputs, so a row's sum needs no reduction between lanes.
#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "kernels/activations.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/vectorised.h"

namespace ampflash::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kBandOutputs = 64;
constexpr int kBandVectors = kBandOutputs / kLanes;
constexpr int kMaxTileInputs = MatrixFormat{Codec::kInt4}.tile_inputs();
constexpr int kTaskRows = 128;

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Integers = int32_t __attribute__((vector_size(kLanes * 4)));

// Without AVX enabled for the whole file, the vector types alone would be aligned for SSE.
struct alignas(kLanes * 4) Band {
  Floats at[kBandVectors];
};

using BandWeights = std::array<Band, kMaxTileInputs>;

template <typename T>
[[gnu::always_inline]] inline T load(const std::byte* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

[[gnu::always_inline]] inline Words load_words(const std::byte* tile, int word_row, int output) {
  return load<Words>(tile + (word_row * kStripOutputs + output) * sizeof(uint32_t));
}

[[gnu::always_inline]] inline void widen_bf16(const std::byte* tile, int first_output, BandWeights& weights) {
  for (int word_row = 0; word_row < kTileWordRows; ++word_row) {
    for (int vector = 0; vector < kBandVectors; ++vector) {
      const Words words = load_words(tile, word_row, first_output + vector * kLanes);
      weights[2 * word_row].at[vector] = std::bit_cast<Floats>(words << 16);
      weights[2 * word_row + 1].at[vector] = std::bit_cast<Floats>(words & 0xffff0000U);
    }
  }
}

[[gnu::always_inline]] inline Floats load_scales(const std::byte* tile, const MatrixFormat& format, int first) {
  Floats scales{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto bits = load<uint16_t>(tile + kTileCodeBytes + (first + lane) * sizeof(uint16_t));
    scales[lane] = format.bf16_scales ? to_float(Bf16{bits}) : to_float(Fp16{bits});
  }
  return scales;
}

[[gnu::always_inline]] inline void widen_int8(const std::byte* tile, const MatrixFormat& format, int first_output,
                                              BandWeights& weights) {
  for (int vector = 0; vector < kBandVectors; ++vector) {
    const int output = first_output + vector * kLanes;
    const Floats scales = load_scales(tile, format, output);
    for (int word_row = 0; word_row < kTileWordRows; ++word_row) {
      const Words words = load_words(tile, word_row, output);
#pragma GCC unroll 4
      for (int input = 0; input < 4; ++input) {
        const Integers codes = std::bit_cast<Integers>(words << (24 - code_shift(8, input))) >> 24;
        weights[4 * word_row + input].at[vector] = __builtin_convertvector(codes, Floats) * scales;
      }
    }
  }
}

[[gnu::always_inline]] inline void widen_int4(const std::byte* tile, const MatrixFormat& format, int first_output,
                                              BandWeights& weights) {
  const int group_words = format.group_size / 8;
  for (int group = 0; group < format.groups(); ++group) {
    for (int vector = 0; vector < kBandVectors; ++vector) {
      const int output = first_output + vector * kLanes;
      const int index = group * kStripOutputs + output;
      const Floats scales = load_scales(tile, format, index);
      const uint32_t packed_zeros = format.has_zeros ? load<uint32_t>(tile + format.zeros_offset() + index / 2)
                                                     : kSymmetricInt4Zero * 0x11111111U;
      const Words zeros = (Words{} + packed_zeros) >> Words{0, 4, 8, 12, 16, 20, 24, 28} & 15;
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

AMPFLASH_VECTORISED void multiply_band(const Matrix& matrix, int first_output, const float* x, int rows, Band* sums) {
  BandWeights weights;
  const int tile_inputs = matrix.format.tile_inputs();
  for (int step = 0; step < matrix.steps(); ++step) {
    const std::byte* tile = matrix.tile(first_output / kStripOutputs, step);
    if (matrix.format.codec == Codec::kInt4) {
      widen_int4(tile, matrix.format, first_output % kStripOutputs, weights);
    } else if (matrix.format.codec == Codec::kInt8) {
      widen_int8(tile, matrix.format, first_output % kStripOutputs, weights);
    } else {
      widen_bf16(tile, first_output % kStripOutputs, weights);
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
  if (args.epilogue == Epilogue::kFloat) {
    std::copy_n(sums.begin(), count, static_cast<float*>(args.out) + first + first_output);
  } else if (args.epilogue == Epilogue::kBf16) {
    std::transform(sums.begin(), sums.begin() + count, static_cast<Bf16*>(args.out) + first + first_output, to_bf16);
  } else {
    Bf16* out = static_cast<Bf16*>(args.out) + first + first_output / 2;
    for (int i = 0; i < count; i += 2) out[i / 2] = to_bf16(gated(args.epilogue, sums[i], sums[i + 1]));
  }
}

}  // namespace

void linear(const LinearArgs& args, ThreadPool& threads) {
  const int64_t inputs = args.weights.inputs;
  std::vector<float> x(std::min(kTaskRows, args.rows) * inputs);
  for (int first_row = 0; first_row < args.rows; first_row += kTaskRows) {
    const int rows = std::min(kTaskRows, args.rows - first_row);
    for (int row = 0; row < rows; ++row) {
      const Bf16* source = args.x + (first_row + row) * args.x_stride;
      std::transform(source, source + inputs, x.begin() + row * inputs, [](Bf16 value) { return to_float(value); });
    }
    threads.for_each(ceil_div(args.weights.outputs, kBandOutputs), [&](int64_t band) {
      const int first_output = static_cast<int>(band) * kBandOutputs;
      std::array<Band, kTaskRows> sums;
      std::fill_n(sums.begin(), rows, Band{});
      multiply_band(args.weights, first_output, x.data(), rows, sums.data());
      for (int row = 0; row < rows; ++row) store_band(args, first_row + row, first_output, sums[row]);
    });
  }
}

}  // namespace ampflash::cpu
