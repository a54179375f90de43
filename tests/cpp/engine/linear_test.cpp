#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "random_matrix.h"
#include "references.h"
#include "weights/rounding.h"

namespace ampflash::testing {
namespace {

struct Shape {
  int rows;
  int outputs;
  int inputs;
};

constexpr auto kArithmetics = std::to_array({Arithmetic::kBf16, Arithmetic::kFp16, Arithmetic::kInt8});

// The tolerance for fp16 accumulation, relative to the norm of a dot product's terms. A quantization group's running
// sum is rounded to fp16 up to eight times, and may be several times that norm.
constexpr double kFp16SumsTolerance = 0x1p-7;

// Runs the matmul into a [rows + 1][outputs + 4] buffer of NaN, so that stray writes show, and returns the buffer.
std::vector<float> multiply(Backend& backend, const RandomMatrix& matrix, const std::vector<Bf16>& x, int rows,
                            Arithmetic arithmetic) {
  const int64_t out_stride = matrix.shape.outputs + 4;
  const auto device_tiles = upload(backend, matrix.tiles);
  const auto device_x = upload(backend, x);
  const auto out = upload(backend, std::vector<float>((rows + 1) * out_stride, NAN));
  backend.linear({out.get(), out_stride, device_x.get(), std::ssize(x) / rows, rows, matrix.on(device_tiles),
                  Epilogue::kFloat, false, arithmetic});
  return out.read();
}

void expect_reference(Backend& backend, const RandomMatrix& matrix, const std::vector<Bf16>& x, int rows,
                      Arithmetic arithmetic) {
  const int outputs = matrix.shape.outputs;
  const int inputs = matrix.shape.inputs;
  const std::vector<float> out = multiply(backend, matrix, x, rows, arithmetic);
  ASSERT_EQ(std::ranges::count_if(out, [](float value) { return !std::isnan(value); }), rows * outputs);
  const bool sums_in_fp16 = arithmetic == Arithmetic::kFp16 && matrix.shape.format.codec == Codec::kInt4;
  const int64_t checked_every = 1 + int64_t{rows} * outputs * inputs / 4'000'000 * 2;
  int64_t i = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const std::vector<double> values = matrix.taken(&x[row * (std::ssize(x) / rows)], arithmetic);
    for (; i < (row + 1) * outputs; i += checked_every) {
      const auto output = static_cast<int>(i % outputs);
      const auto [sum, norm] = matrix.dot(output, values);
      ASSERT_NEAR(out[row * (outputs + 4) + output], sum,
                  sums_in_fp16 ? kFp16SumsTolerance * norm : 2e-5 * std::sqrt(inputs))
          << "row " << row << ", output " << output;
    }
  }
}

TEST_P(EveryBackend, LinearMatchesReferenceAndWritesNothingElse) {
  // Each shape is {rows, outputs, inputs}. On 82 and 132 SMs, the large ones cover the ways to divide a GEMM: full
  // waves of output tiles, a stream-K remainder, and a short last block of rows. The last needs two int8 quantization
  // passes.
  const std::vector<Shape> shapes{{1, 8, 8},        {7, 264, 192},     {16, 520, 2688},  {17, 1024, 136},
                                  {31, 256, 5376},  {33, 2304, 640},   {57, 392, 1288},  {65, 776, 1160},
                                  {200, 5376, 264}, {530, 10240, 136}, {801, 5632, 392}, {1230, 3720, 776}};
  backend().allocate_workspace({.max_rows = 128, .max_inputs = 5376});
  for (const MatrixFormat& format : kFormats) {
    for (const auto [rows, outputs, inputs] : shapes) {
      const RandomMatrix matrix(outputs, inputs, format, random_);
      const int64_t x_stride = inputs + 8;
      std::vector<Bf16> x = random_bf16(rows * x_stride);
      for (int row = 0; row < rows; ++row) std::fill_n(&x[row * x_stride + inputs], 8, kBf16Nan);
      for (const Arithmetic arithmetic : kArithmetics) {
        const bool is_ignored =
            format.codec != Codec::kInt4 || (arithmetic == Arithmetic::kFp16 && GetParam() == Target::kCpu);
        if (arithmetic != Arithmetic::kBf16 && is_ignored && rows > 7) continue;
        SCOPED_TRACE(concat("group ", format.group_size, ", ", rows, " x ", outputs, " x ", inputs, ", arithmetic ",
                            static_cast<int>(arithmetic)));
        expect_reference(backend(), matrix, x, rows, arithmetic);
      }
    }
  }
}

// Multiplying by the identity reads out the weights as requantized to int8. Each must be a multiple of `step`, which is
// 1 / 127 of its output channel's largest possible weight.
TEST_P(EveryBackend, PerTokenInt8RoundsEachWeightToItsOutputsSteps) {
  constexpr int kOutputs = 264;
  constexpr int kInputs = 392;
  backend().allocate_workspace({.max_rows = kInputs, .max_inputs = kInputs});
  const std::vector<Bf16> identity = identity_matrix(kInputs);
  for (const MatrixFormat& format : kInt4Formats) {
    const RandomMatrix matrix(kOutputs, kInputs, format, random_);
    RandomMatrix lowest = matrix;
    RandomMatrix highest = matrix;
    lowest.fill(0, kTileCodeBytes, 0);
    highest.fill(0, kTileCodeBytes, 0xffff);
    const std::vector<float> out = multiply(backend(), matrix, identity, kInputs, Arithmetic::kInt8PerToken);
    for (int output = 0; output < kOutputs; ++output) {
      double step = 0;
      for (int input = 0; input < kInputs; input += 32)
        step = std::max(
            {step, std::abs(lowest.weight(output, input)) / 127, std::abs(highest.weight(output, input)) / 127});
      for (int input = 0; input < kInputs; ++input) {
        const double code = out[input * (kOutputs + 4) + output] / step;
        ASSERT_NEAR(code, std::round(code), 1e-3) << "group " << format.group_size << ", output " << output;
        // Allow 0.5 for rounding the weight. The group's scale is rounded too, which adds 1 / 32 for each int4 level.
        ASSERT_NEAR(code, matrix.weight(output, input) / step, 0.501 + (format.has_zeros ? 15 : 8) / 32.0);
      }
    }
  }
}

// The identity follows the random rows, so the same call also reads out the requantized weights.
TEST_P(EveryBackend, PerTokenInt8RoundsEachRowWithOneScale) {
  backend().allocate_workspace({.max_rows = 128, .max_inputs = 1288});
  for (const MatrixFormat& format : kInt4Formats) {
    for (const auto [rows, outputs, inputs] : {Shape{65, 136, 1288}, Shape{530, 10240, 136}}) {
      const RandomMatrix matrix(outputs, inputs, format, random_);
      std::vector<Bf16> x = random_bf16(size_t{1} * (rows + inputs) * inputs);
      std::fill(x.begin() + rows * inputs, x.end(), Bf16{});
      for (int input = 0; input < inputs; ++input) x[(rows + input) * inputs + input] = to_bf16(1);
      const std::vector<float> out = multiply(backend(), matrix, x, rows + inputs, Arithmetic::kInt8PerToken);
      for (int i = 0; i < rows * outputs; i += 1 + rows * outputs / 5000) {
        const auto row = std::span(x).subspan(i / outputs * inputs, inputs);
        const float step =
            std::abs(to_float(std::ranges::max(row, {}, [](Bf16 v) { return std::abs(to_float(v)); }))) / 127;
        double wanted = 0;
        for (int input = 0; input < inputs; ++input)
          wanted +=
              std::nearbyint(to_float(row[input]) / step) * step * out[(rows + input) * (outputs + 4) + i % outputs];
        ASSERT_NEAR(out[i / outputs * (outputs + 4) + i % outputs], wanted, 2e-5 * std::sqrt(inputs))
            << "element " << i;
      }
    }
  }
}

TEST_P(EveryBackend, LinearDequantizesEveryByteExactly) {
  constexpr int kInputs = 64;
  const std::vector<Bf16> identity = identity_matrix(kInputs);
  for (const MatrixFormat& format : {rounded_format(Codec::kInt8), kAsymmetricInt8, kFp8Format,
                                     MatrixFormat{Codec::kInt8, 32}, MatrixFormat{Codec::kFp8, 64}}) {
    RandomMatrix matrix(kStripOutputs, kInputs, format, random_);
    for (int i = 0; i < 512; ++i) matrix.tiles[i] = i / 2 * 0x101;
    const std::vector<float> out = multiply(backend(), matrix, identity, kInputs, Arithmetic::kBf16);
    for (int i = 0; i < kInputs * kStripOutputs; ++i) {
      const int input = i / kStripOutputs;
      ASSERT_EQ(out[input * (kStripOutputs + 4) + i % kStripOutputs], matrix.weight(i % kStripOutputs, input))
          << "codec " << static_cast<int>(format.codec) << ", element " << i;
    }
  }
}

TEST_P(EveryBackend, LinearTakesInputsInTheMatrixsOrder) {
  constexpr int kOutputs = 136;
  constexpr int kInputs = 264;
  constexpr int kOrdered = 352;
  constexpr int kRows = 300;  // more rows than the act-order permutation handles at once
  backend().allocate_workspace({.max_rows = 128, .max_inputs = 3 * kInputs});
  std::vector<int32_t> order(kOrdered, kNoInput);
  std::iota(order.begin(), order.begin() + kInputs, 0);
  std::ranges::shuffle(order, random_);
  const RandomMatrix matrix(kOutputs, kOrdered, kAsymmetricInt4, random_);
  const std::vector<Bf16> x = random_bf16(size_t{kRows} * kInputs);
  const auto device_tiles = put(matrix.tiles);
  const auto device_order = put(order);
  const auto device_x = put(x);
  const Matrix weights{device_tiles.buffer.get(), kOutputs, kInputs, kAsymmetricInt4, kOrdered, device_order.get()};
  for (const Arithmetic arithmetic : {Arithmetic::kBf16, Arithmetic::kInt8}) {
    const auto device_out = put(std::vector<float>(size_t{kRows} * kOutputs, NAN));
    backend().linear(
        {device_out.get(), kOutputs, device_x.get(), kInputs, kRows, weights, Epilogue::kFloat, false, arithmetic});
    const std::vector<float> out = device_out.read();
    for (int i = 0; i < kRows * kOutputs; i += 7) {
      std::vector<double> row(kOrdered);
      std::ranges::transform(order, row.begin(), [&](int input) {
        return input == kNoInput ? 0 : to_float(x[i / kOutputs * kInputs + input]);
      });
      ASSERT_NEAR(out[i], matrix.dot(i % kOutputs, row).sum, 2e-5 * std::sqrt(kOrdered)) << "element " << i;
    }
  }
}

// Test activations: rows far outside fp16's range, rows with outliers, and rows that maximise a group's sum.
std::vector<Bf16> extreme_rows(const std::vector<float>& normal, int inputs) {
  std::vector<Bf16> x(normal.size());
  for (int i = 0; i < std::ssize(x); ++i) {
    const int input = i % inputs;
    const std::array values{normal[i] * 0x1p60F,
                            normal[i] * 0x1p-60F,
                            normal[i] * (input % 97 == 0 ? 3e5F : 1),
                            normal[i] * (input / 128 == 1 ? 1e9F : 1e-3F),
                            0x1.fep20F,
                            -0x1.fep-3F,
                            0.0F};
    x[i] = to_bf16(values[i / inputs % values.size()]);
  }
  return x;
}

TEST_P(EveryBackend, LinearKeepsTheRangeOfBf16) {
  constexpr int kOutputs = 24;
  constexpr int kInputs = 640;
  backend().allocate_workspace({.max_rows = 128, .max_inputs = kInputs});
  for (const MatrixFormat& format : kInt4Formats) {
    std::vector<RandomMatrix> matrices(3, {kOutputs, kInputs, format, random_});
    matrices[1].fill(0, kTileCodeBytes, 0xffff);
    matrices[1].fill(format.zeros_offset(), format.tile_bytes(), 0);
    matrices[2].fill(kTileCodeBytes, format.zeros_offset(), 0, 2);
    for (int trial = 0; trial < 18; ++trial) {
      const RandomMatrix& matrix = matrices[trial % 3];
      const Arithmetic arithmetic = kArithmetics[trial / 3 % 3];
      const int rows = trial < 9 ? 14 : 91;
      const std::vector<Bf16> x = extreme_rows(random_floats(size_t{kInputs} * rows), kInputs);
      const std::vector<float> out = multiply(backend(), matrix, x, rows, arithmetic);
      for (int i = 0; i < rows * kOutputs; ++i) {
        const int row = i / kOutputs;
        const auto [sum, norm] = matrix.dot(i % kOutputs, matrix.taken(&x[size_t{kInputs} * row], arithmetic));
        // n equal terms add up to sqrt(n) times their norm, so the tolerance grows to match.
        const double size = norm * (row % 7 < 4 ? 1 : std::sqrt(format.group_size));
        ASSERT_NEAR(out[row * (kOutputs + 4) + i % kOutputs], sum,
                    size * (arithmetic == Arithmetic::kFp16 ? kFp16SumsTolerance : 2e-5))
            << "group " << format.group_size << ", trial " << trial << ", row " << row;
      }
    }
  }
}

TEST_P(EveryBackend, LinearKeepsSmallInputsBesideAnOutlierInFp16) {
  constexpr int kInputs = 128;
  RandomMatrix matrix(8, kInputs, kSymmetricInt4, random_);
  matrix.fill(0, kStripOutputs * 4, 0x8888);  // the first eight weights are zero
  std::vector<Bf16> x = random_bf16(kInputs);
  x[3] = to_bf16(1e5F);
  expect_reference(backend(), matrix, x, 1, Arithmetic::kFp16);
}

TEST_P(EveryBackend, LinearLetsANanSpoilItsOwnRowAlone) {
  constexpr int kOutputs = 136;
  constexpr int kInputs = 256;
  constexpr std::ptrdiff_t kSpoiled = 5;
  backend().allocate_workspace({.max_rows = 128, .max_inputs = kInputs});
  const RandomMatrix matrix(kOutputs, kInputs, kSymmetricInt4, random_);
  for (const int rows : {9, 70}) {
    std::vector<Bf16> x = random_bf16(size_t{kInputs} * rows);
    x[kSpoiled * kInputs + 200] = kBf16Nan;
    for (const Arithmetic arithmetic :
         {Arithmetic::kBf16, Arithmetic::kFp16, Arithmetic::kInt8, Arithmetic::kInt8PerToken}) {
      const std::vector<float> out = multiply(backend(), matrix, x, rows, arithmetic);
      for (int i = 0; i < rows * kOutputs; ++i) {
        ASSERT_EQ(std::isnan(out[i / kOutputs * (kOutputs + 4) + i % kOutputs]), i / kOutputs == kSpoiled)
            << "arithmetic " << static_cast<int>(arithmetic) << ", element " << i;
      }
    }
  }
}

TEST_P(EveryBackend, LinearEpiloguesMatchTheirDefinitions) {
  constexpr int kRows = 139;  // needs one large and one small block of rows
  constexpr int kOutputs = 528;
  constexpr int kInputs = 384;
  const RandomMatrix matrix(kOutputs, kInputs, kSymmetricInt4, random_);
  const std::vector<Bf16> x = random_bf16(size_t{kRows} * kInputs);
  const auto device_tiles = put(matrix.tiles);
  const auto device_x = put(x);
  for (const Epilogue epilogue : {Epilogue::kBf16, Epilogue::kGatedGelu, Epilogue::kGatedSilu}) {
    const int width = epilogue == Epilogue::kBf16 ? kOutputs : kOutputs / 2;
    const auto device_out = put(std::vector<Bf16>(size_t{kRows} * width, kBf16Nan));
    backend().linear({device_out.get(), width, device_x.get(), kInputs, kRows, matrix.on(device_tiles), epilogue});
    const std::vector<Bf16> out = device_out.read();
    for (int i = 0; i < kRows * width; ++i) {
      const std::vector<double> row = matrix.taken(&x[size_t{kInputs} * (i / width)]);
      double wanted = matrix.dot(i % width * (kOutputs / width), row).sum;
      if (epilogue == Epilogue::kGatedGelu) {
        wanted *= 0.5 * (1 + std::tanh(0.7978845608 * (wanted + 0.044715 * std::pow(wanted, 3))));
      } else if (epilogue == Epilogue::kGatedSilu) {
        wanted = silu(wanted);
      }
      if (epilogue != Epilogue::kBf16) wanted *= matrix.dot(i % width * 2 + 1, row).sum;
      ASSERT_NEAR(to_float(out[i]), wanted, 2e-4 + std::abs(wanted) * kBf16Rounding) << "element " << i;
    }
  }
}

TEST_P(EveryBackend, LinearRowDoesNotDependOnTheOtherRows) {
  constexpr int kMostRows = 128;
  constexpr int kOutputs = 768;
  constexpr int kInputs = 2688;
  backend().allocate_workspace({.max_rows = kMostRows, .max_inputs = kInputs});
  for (const MatrixFormat& format : kFormats) {
    const RandomMatrix matrix(kOutputs, kInputs, format, random_);
    const auto device_tiles = put(matrix.tiles);
    const auto device_x = put(random_bf16(size_t{kMostRows} * kInputs));
    const auto last_row_of = [&](int rows, Arithmetic arithmetic) {
      const auto out = put(std::vector<uint32_t>(size_t{kOutputs} * rows));
      backend().linear({out.get(), kOutputs, device_x.get() + int64_t{kMostRows - rows} * kInputs, kInputs, rows,
                        matrix.on(device_tiles), Epilogue::kFloat, true, arithmetic});
      const std::vector<uint32_t> bits = out.read();
      return std::vector(bits.end() - kOutputs, bits.end());
    };
    for (const Arithmetic arithmetic : kArithmetics) {
      const std::vector<uint32_t> alone = last_row_of(1, arithmetic);
      for (const int rows : {2, 8, 9, 16, 17, 25, 33, 49, 64, 65, 97, kMostRows}) {
        EXPECT_EQ(last_row_of(rows, arithmetic), alone)
            << rows << " rows, group " << format.group_size << ", arithmetic " << static_cast<int>(arithmetic);
      }
    }
  }
}

TEST_P(EveryBackend, LinearLeavesPartialSumsThatAddUpAlikeForAnyRowCount) {
  constexpr int kMostRows = 100;
  for (const MatrixFormat& format : {MatrixFormat{Codec::kBf16}, kSymmetricInt4, kAsymmetricInt4, kFp8Format}) {
    for (const auto& [outputs, inputs] : {std::pair{8, 8}, {136, 5376}, {96, 6152}, {5376, 1288}, {34'000, 264}}) {
      SCOPED_TRACE(concat("group ", format.group_size, ", ", outputs, " x ", inputs));
      const RandomMatrix matrix(outputs, inputs, format, random_);
      const std::vector<Bf16> x = random_bf16(size_t{kMostRows} * inputs);
      const auto device_tiles = put(matrix.tiles);
      const auto device_x = put(x);
      const auto last_row_of = [&](int rows) {
        const int64_t size = int64_t{rows} * outputs;
        const auto out = put(std::vector<Bf16>(PartialSums::kMost * size, kBf16Nan));
        const PartialSums partial_sums =
            backend().linear({out.get(), outputs, device_x.get() + int64_t{kMostRows - rows} * inputs, inputs, rows,
                              matrix.on(device_tiles), Epilogue::kBf16, true, Arithmetic::kBf16, size});
        const std::vector<Bf16> terms = out.read();
        EXPECT_EQ(std::ranges::count_if(terms, [](Bf16 term) { return !std::isnan(to_float(term)); }),
                  partial_sums.count * size);
        std::vector<double> sums(outputs);
        for (int64_t i = 0; i < int64_t{partial_sums.count} * outputs; ++i) {
          sums[i % outputs] += to_float(terms[i / outputs * partial_sums.stride + size - outputs + i % outputs]);
        }
        return sums;
      };
      const std::vector<double> alone = last_row_of(1);
      const std::vector<double> row = matrix.taken(&x[size_t{kMostRows - 1} * inputs]);
      for (int output = 0; output < outputs; output += 7) {
        // Each partial sum is rounded to bf16, and may be several times the norm of the dot product's terms.
        const auto [sum, norm] = matrix.dot(output, row);
        ASSERT_NEAR(alone[output], sum, 6 * norm * kBf16Rounding) << "output " << output;
      }
      for (const int rows : {16, 33, 70, kMostRows}) EXPECT_TRUE(last_row_of(rows) == alone) << rows << " rows";
    }
  }
}

TEST(Rounding, EveryWeightTakesItsNearestCode) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 400; ++trial) {
    const MatrixFormat format = rounded_format(trial % 2 == 0 ? Codec::kInt4 : Codec::kInt8);
    std::normal_distribution normal(0.0F, std::pow(10.0F, static_cast<float>(trial % 13 - 8)));
    std::array<Bf16, 128> weights{};
    if (trial >= 2) std::ranges::generate(weights, [&] { return to_bf16(normal(random)); });
    const RoundedGroup group = round_group(std::bit_cast<std::array<uint32_t, 64>>(weights), format.codec);

    RandomMatrix matrix(8, format.tile_inputs(), format, random);
    for (int i = 0; i < 2 * kTileWordRows; ++i)
      matrix.tiles[i / 2 * 2 * kStripOutputs + i % 2] = group.words[i / 2] >> (i % 2 * 16);
    matrix.tiles[kTileCodeBytes / 2] = group.scale.bits;
    const double step = to_float(group.scale);
    const int half_range = 1 << (format.bits() - 1);
    double peak = 0;
    for (int input = 0; input < format.tile_inputs(); ++input) {
      const double weight = to_float(weights[input]);
      peak = std::max(peak, std::abs(weight));
      const double reachable = step == 0 ? 0 : std::min<double>(weight / step, half_range - 1) * step;
      ASSERT_NEAR(matrix.weight(0, input), reachable, std::abs(step) * 0.5001) << "trial " << trial;
    }
    EXPECT_EQ(std::abs(step) * half_range, peak);
  }
}

TEST_P(EveryBackend, EmbedCopiesOwnTokensAndZeroesOthers) {
  constexpr int kWidth = 584;
  constexpr TokenId kFirst = 512;
  const std::vector<TokenId> tokens{0, 511, 512, 767, 768, 1023, 1024};
  for (const Codec codec : {Codec::kBf16, Codec::kInt8}) {
    const RandomMatrix table(512, kWidth, rounded_format(codec), random_);
    const auto device_tiles = put(table.tiles);
    const auto device_tokens = put(tokens);
    const auto device_out = put(std::vector<Bf16>(tokens.size() * kWidth, kBf16Nan));
    backend().embed(
        {device_out.get(), device_tokens.get(), static_cast<int>(tokens.size()), table.on(device_tiles), kFirst});
    const std::vector<Bf16> out = device_out.read();
    for (int i = 0; i < std::ssize(out); ++i) {
      const TokenId own = tokens[i / kWidth] - kFirst;
      const double wanted = own >= 0 && own < 512 ? table.weight(own, i % kWidth) : 0;
      ASSERT_EQ(out[i].bits, to_bf16(static_cast<float>(wanted)).bits) << "element " << i;
    }
  }
}

}  // namespace
}  // namespace ampflash::testing
