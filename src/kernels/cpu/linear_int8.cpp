#include "kernels/cpu/linear_int8.h"

#include <immintrin.h>

#include <algorithm>
#include <span>

#include "kernels/int8_rows.h"

namespace ampflash::cpu {
namespace {

using Step = Int8Rows::Step;
using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));

// How many 32-bit words of int4 weights are accumulated in int16 before widening to int32. Four words hold 32 weights,
// whose products go into two int16 sums. So each sum is at most 16 x 15 x 127 = 30,480, and cannot overflow.
constexpr int kWordsAtOnce = 4;

Step quantize_step(std::span<const Bf16> values, int group_size) {
  Step step{};
  for (int first = 0; first < std::ssize(values); first += group_size) {
    const int end = std::min(first + group_size, static_cast<int>(values.size()));
    uint16_t peak = 0;
    for (int input = first; input < end; ++input) peak = std::max<uint16_t>(peak, values[input].bits & 0x7fffU);
    const float scale = step.scales[first / group_size] = int8_scale(peak);
    for (int input = first; input < end; ++input) {
      const uint32_t code = int8_code(to_float(values[input]), scale) & 0xffU;
      const int nibble = code_shift(4, input % 8) / 4;
      step.codes[input / 8 * 2 + nibble % 2] |= code << (nibble / 2 * 8);
      step.code_sums[first / group_size] += static_cast<int8_t>(code);
    }
  }
  return step;
}

// The two steps of an int8 dot product, in AVX2 and in portable code: add_products sums the products of adjacent bytes
// into 16 bits, and add_pairs sums adjacent 16-bit values into 32. Arguments are references because vectors are passed
// differently with and without AVX.
struct Avx2 {
  [[gnu::target("avx2")]] static void add_products(Shorts& sums, const Words& weights, const Words& inputs) {
    sums += Shorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
  }
  [[gnu::target("avx2")]] static void add_pairs(Integers& sums, const Shorts& pairs) {
    sums += Integers(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
  }
};

struct Portable {
  static void add_products(Shorts& sums, const Words& weights, const Words& inputs) {
    sums += (Shorts(weights) & 0xff) * (Shorts(inputs << 8) >> 8) + (Shorts(weights) >> 8) * (Shorts(inputs) >> 8);
  }
  static void add_pairs(Integers& sums, const Shorts& pairs) {
    sums += (Integers(Words(pairs) << 16) >> 16) + (Integers(pairs) >> 16);
  }
};

// One quantization group of int4 weights for 64 output channels, unpacked to one weight in each byte.
struct alignas(kLanes * 4) GroupWeights {
  Words bytes[2 * kTileWordRows][kBandVectors];
  Integers zeros[kBandVectors];
  Floats scales[kBandVectors];
};

[[gnu::always_inline]] inline void unpack_group(const std::byte* tile, const MatrixFormat& format, int group,
                                                int first_output, GroupWeights& weights) {
  const int words = format.group_size / 8;
  for (int vector = 0; vector < kBandVectors; ++vector) {
    const int output = first_output + vector * kLanes;
    weights.zeros[vector] = Integers(load_zeros(tile, format, group * kStripOutputs + output));
    weights.scales[vector] = load_scales(tile, format, group * kStripOutputs + output);
    for (int i = 0; i < 2 * words; ++i) {
      weights.bytes[i][vector] = load_words(tile, group * words + i / 2, output) >> (i % 2 * 4) & 0x0f0f0f0fU;
    }
  }
}

template <typename Instructions>
[[gnu::always_inline]] inline void add_group(const GroupWeights& weights, const Step& step, int group, int words,
                                             Band& total) {
  Integers sums[kBandVectors];
  for (int vector = 0; vector < kBandVectors; ++vector) sums[vector] = weights.zeros[vector] * -step.code_sums[group];
  for (int first = 0; first < 2 * words; first += 2 * kWordsAtOnce) {
    Shorts pairs[kBandVectors] = {};
#pragma GCC unroll 1
    for (int i = first; i < first + 2 * kWordsAtOnce; ++i) {
      const Words inputs = Words{} + step.codes[2 * group * words + i];
#pragma GCC unroll 8
      for (int vector = 0; vector < kBandVectors; ++vector) {
        Instructions::add_products(pairs[vector], weights.bytes[i][vector], inputs);
      }
    }
#pragma GCC unroll 8
    for (int vector = 0; vector < kBandVectors; ++vector) Instructions::add_pairs(sums[vector], pairs[vector]);
  }
  for (int vector = 0; vector < kBandVectors; ++vector) {
    total.at[vector] += __builtin_convertvector(sums[vector], Floats) * weights.scales[vector] * step.scales[group];
  }
}

template <typename Instructions>
[[gnu::always_inline]] inline void multiply(const Matrix& matrix, int first_output, const Step* steps, int rows,
                                            Band* sums) {
  GroupWeights weights;
  for (int step = 0; step < matrix.steps(); ++step, steps += rows) {
    const std::byte* tile = matrix.tile(first_output / kStripOutputs, step);
    for (int group = 0; group < matrix.format.groups(); ++group) {
      unpack_group(tile, matrix.format, group, first_output % kStripOutputs, weights);
      for (int row = 0; row < rows; ++row) {
        add_group<Instructions>(weights, steps[row], group, matrix.format.group_size / 8, sums[row]);
      }
    }
  }
}

[[gnu::target("avx2"), gnu::flatten]] void multiply_with_avx2(const Matrix& matrix, int first_output, const Step* steps,
                                                              int rows, Band* sums) {
  multiply<Avx2>(matrix, first_output, steps, rows, sums);
}

}  // namespace

Int8Rows::Int8Rows(const Bf16* x, int64_t stride, int rows, const Matrix& weights, ThreadPool& threads)
    : weights_(weights), rows_(rows), steps_(static_cast<size_t>(rows) * weights.steps()) {
  const int64_t tile_inputs = weights.format.tile_inputs();
  threads.for_each(weights.steps(), [&](int64_t step) {
    const auto inputs = static_cast<size_t>(std::min(tile_inputs, weights.inputs - step * tile_inputs));
    for (int row = 0; row < rows; ++row) {
      steps_[step * rows + row] =
          quantize_step({x + row * stride + step * tile_inputs, inputs}, weights.format.group_size);
    }
  });
}

void Int8Rows::multiply_band(int first_output, Band* sums) const {
  if (__builtin_cpu_supports("avx2")) {
    multiply_with_avx2(weights_, first_output, steps_.data(), rows_, sums);
  } else {
    multiply<Portable>(weights_, first_output, steps_.data(), rows_, sums);
  }
}

}  // namespace ampflash::cpu
