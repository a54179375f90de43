#include <algorithm>
#include <cmath>

#include "every_backend.h"
#include "weights/rounding.h"

namespace ampflash::testing {
namespace {

constexpr auto kFormats = std::to_array<MatrixFormat>({{Codec::kBf16},
                                                       {Codec::kInt4, 128, false, false},
                                                       {Codec::kInt4, 128, true, true},
                                                       {Codec::kInt4, 64, true, false},
                                                       {Codec::kInt4, 32, false, true},
                                                       {Codec::kInt4, 32, true, false},
                                                       rounded_format(Codec::kInt8)});

// Random tiles, and their values as kernels/matrix.h defines them.
class RandomMatrix {
 public:
  RandomMatrix(int outputs, int inputs, const MatrixFormat& format, std::mt19937& random)
      : shape{nullptr, outputs, inputs, format}, tiles(shape.strips() * shape.strip_bytes() / 2) {
    std::uniform_real_distribution value(-0.05F, 0.05F);
    const size_t tile_size = format.tile_bytes() / 2;
    for (size_t i = 0; i < tiles.size(); ++i) {
      const auto byte = static_cast<int>(i % tile_size * 2);
      const bool is_scale = byte >= kTileCodeBytes && byte < format.zeros_offset();
      tiles[i] = format.codec == Codec::kBf16 || (is_scale && format.bf16_scales) ? to_bf16(value(random)).bits
                 : is_scale                                                       ? to_fp16(value(random)).bits
                                                                                  : static_cast<uint16_t>(random());
    }
  }

  [[nodiscard]] double weight(int output, int input) const {
    const MatrixFormat& format = shape.format;
    const size_t tile = size_t{1} * (output / kStripOutputs) * shape.steps() + input / format.tile_inputs();
    const uint16_t* halves = &tiles[tile * format.tile_bytes() / 2];
    const int column = output % kStripOutputs;
    const int within = input % format.tile_inputs();
    const uint16_t half = halves[(within / format.word_inputs() * kStripOutputs + column) * 2 + input % 2];
    if (format.codec == Codec::kBf16) return to_float(Bf16{half});
    const int group = within / format.group_size * kStripOutputs + column;
    const uint16_t scale = halves[kTileCodeBytes / 2 + group];
    if (format.codec == Codec::kInt8)
      return static_cast<int8_t>(half >> (input % 4 / 2 * 8)) * double{to_float(Bf16{scale})};
    const int zero = format.has_zeros ? halves[format.zeros_offset() / 2 + group / 4] >> (group % 4 * 4) & 15 : 8;
    const double centred = (half >> (input % 8 / 2 * 4) & 15) - zero;
    return centred * (format.bf16_scales ? to_float(Bf16{scale}) : to_float(Fp16{scale}));
  }

  [[nodiscard]] double product(int output, const Bf16* row) const {
    double sum = 0;
    for (int input = 0; input < shape.inputs; ++input) sum += weight(output, input) * to_float(row[input]);
    return sum;
  }

  [[nodiscard]] Matrix on(const DeviceArray<uint16_t>& device) const {
    return {device.buffer.get(), shape.outputs, shape.inputs, shape.format};
  }

  Matrix shape;
  std::vector<uint16_t> tiles;
};

struct Shape {
  int rows;
  int outputs;
  int inputs;
};

TEST_P(EveryBackend, LinearMatchesReferenceAndWritesNothingElse) {
  // The last shapes reach the kernel for whole jobs, with 82 and with 132 multiprocessors, and leave it a remainder.
  const std::vector<Shape> shapes{{1, 8, 8},         {7, 264, 192},   {16, 520, 2688}, {17, 1024, 136},
                                  {31, 256, 5376},   {33, 2304, 640}, {65, 776, 1160}, {200, 5376, 264},
                                  {530, 10240, 136}, {801, 5632, 392}};
  for (const MatrixFormat& format : kFormats) {
    for (const auto [rows, outputs, inputs] : shapes) {
      SCOPED_TRACE(concat("group ", format.group_size, ", ", rows, " x ", outputs, " x ", inputs));
      const RandomMatrix matrix(outputs, inputs, format, random_);
      const int64_t x_stride = inputs + 8;
      const int64_t out_stride = outputs + 4;
      std::vector<Bf16> x = random_bf16(rows * x_stride);
      for (int row = 0; row < rows; ++row) std::fill_n(&x[row * x_stride + inputs], 8, kBf16Nan);
      const auto device_tiles = put(matrix.tiles);
      const auto device_x = put(x);
      const auto device_out = put(std::vector<float>((rows + 1) * out_stride, NAN));
      backend().linear(
          {device_out.get(), out_stride, device_x.get(), x_stride, rows, matrix.on(device_tiles), Epilogue::kFloat});

      const std::vector<float> out = device_out.read();
      ASSERT_EQ(std::ranges::count_if(out, [](float value) { return !std::isnan(value); }), rows * outputs);
      const int64_t checked_every = 1 + int64_t{rows} * outputs * inputs / 4'000'000 * 2;
      for (int64_t i = 0; i < int64_t{rows} * outputs; i += checked_every) {
        const int64_t row = i / outputs;
        const auto output = static_cast<int>(i % outputs);
        ASSERT_NEAR(out[row * out_stride + output], matrix.product(output, &x[row * x_stride]),
                    2e-5 * std::sqrt(inputs))
            << "row " << row << ", output " << output;
      }
    }
  }
}

TEST_P(EveryBackend, LinearEpiloguesMatchTheirDefinitions) {
  constexpr int kRows = 11;
  constexpr int kOutputs = 528;
  constexpr int kInputs = 384;
  const RandomMatrix matrix(kOutputs, kInputs, kFormats[1], random_);
  const std::vector<Bf16> x = random_bf16(size_t{kRows} * kInputs);
  const auto device_tiles = put(matrix.tiles);
  const auto device_x = put(x);
  for (const Epilogue epilogue : {Epilogue::kBf16, Epilogue::kGatedGelu, Epilogue::kGatedSilu}) {
    const int width = epilogue == Epilogue::kBf16 ? kOutputs : kOutputs / 2;
    const auto device_out = put(std::vector<Bf16>(size_t{kRows} * width, kBf16Nan));
    backend().linear({device_out.get(), width, device_x.get(), kInputs, kRows, matrix.on(device_tiles), epilogue});
    const std::vector<Bf16> out = device_out.read();
    for (int i = 0; i < kRows * width; ++i) {
      const Bf16* row = &x[size_t{kInputs} * (i / width)];
      double wanted = matrix.product(i % width * (kOutputs / width), row);
      if (epilogue == Epilogue::kGatedGelu) {
        wanted *= 0.5 * (1 + std::tanh(0.7978845608 * (wanted + 0.044715 * std::pow(wanted, 3))));
      } else if (epilogue == Epilogue::kGatedSilu) {
        wanted /= 1 + std::exp(-wanted);
      }
      if (epilogue != Epilogue::kBf16) wanted *= matrix.product(i % width * 2 + 1, row);
      ASSERT_NEAR(to_float(out[i]), wanted, 2e-4 + std::abs(wanted) * kBf16Rounding) << "element " << i;
    }
  }
}

TEST_P(EveryBackend, LinearRowDoesNotDependOnItsCompany) {
  constexpr int kMostRows = 128;
  constexpr int kOutputs = 768;
  constexpr int kInputs = 2688;
  for (const MatrixFormat& format : kFormats) {
    const RandomMatrix matrix(kOutputs, kInputs, format, random_);
    const auto device_tiles = put(matrix.tiles);
    const auto device_x = put(random_bf16(size_t{kMostRows} * kInputs));
    const auto last_row_of = [&](int rows) {
      const auto out = put(std::vector<uint32_t>(size_t{kOutputs} * rows));
      backend().linear({out.get(), kOutputs, device_x.get() + int64_t{kMostRows - rows} * kInputs, kInputs, rows,
                        matrix.on(device_tiles), Epilogue::kFloat, true});
      const std::vector<uint32_t> bits = out.read();
      return std::vector(bits.end() - kOutputs, bits.end());
    };
    const std::vector<uint32_t> alone = last_row_of(1);
    for (const int rows : {2, 8, 9, 16, 17, 25, 33, 64, 65, kMostRows}) {
      EXPECT_EQ(last_row_of(rows), alone) << rows << " rows, group " << format.group_size;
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
