// The CUDA back end may fuse consecutive matmuls and norms into one kernel. The results must be bit-identical.
#include "random_matrix.h"

namespace ampflash::testing {
namespace {

struct Sizes {
  int hidden;
  int wide;
};

// A down projection, a norm and a gated up projection, repeated three times, with random weights.
class Layers {
 public:
  Layers(Backend& backend, const MatrixFormat& format, Sizes sizes, std::mt19937& random)
      : backend_(backend), sizes_(sizes) {
    for (const auto& [outputs, inputs] : {std::pair{sizes.hidden, sizes.wide}, {2 * sizes.wide, sizes.hidden}}) {
      const RandomMatrix matrix(outputs, inputs, format, random);
      matrices_.push_back(matrix.on(tiles_.emplace_back(upload(backend, matrix.tiles))));
    }
  }

  // Returns every buffer's bits.
  [[nodiscard]] std::vector<std::vector<uint16_t>> run(const std::vector<Bf16>& x, const std::vector<float>& gains,
                                                       int rows, Arithmetic arithmetic, bool fused) const {
    const auto [hidden, wide] = sizes_;
    const auto zeros = [&](int width) { return upload(backend_, std::vector<uint16_t>(size_t{1} * rows * width)); };
    const auto halves = [](const DeviceArray<uint16_t>& array) { return reinterpret_cast<Bf16*>(array.get()); };
    const auto input = upload(backend_, x);
    const auto norm = upload(backend_, gains);
    const auto branch = zeros(PartialSums::kMost * hidden);
    const auto residual = zeros(2 * hidden);
    const auto normed = zeros(hidden);
    const auto tap = zeros(hidden);
    const auto activated = zeros(wide);
    for (int layer = 0; layer < 3; ++layer) {
      const PartialSums sums =
          backend_.linear({branch.get(), hidden, layer == 0 ? input.get() : halves(activated), wide, rows, matrices_[0],
                           Epilogue::kBf16, true, arithmetic, int64_t{rows} * hidden, fused});
      backend_.add_norm({halves(normed), reinterpret_cast<float*>(residual.get()), halves(branch), rows, hidden,
                         layer == 0, layer == 1 ? nullptr : norm.get(), 0.75F, norm.get() + 8, 1e-6F,
                         layer == 1 ? halves(tap) : nullptr, hidden, sums});
      backend_.linear({activated.get(), wide, halves(normed), hidden, rows, matrices_[1], Epilogue::kGatedGelu, true,
                       arithmetic, 0, fused});
    }
    return {residual.read(), normed.read(), tap.read(), activated.read()};
  }

 private:
  Backend& backend_;
  Sizes sizes_;
  std::vector<DeviceArray<uint16_t>> tiles_;
  std::vector<Matrix> matrices_;
};

TEST_P(EveryBackend, FusedMatmulsAndNormsEqualSeparateOnes) {
  if (GetParam() == Target::kCpu) GTEST_SKIP() << "the CPU fuses nothing";
  backend().allocate_workspace({.max_rows = kMaxShortRows, .max_inputs = kMaxHiddenSize});
  for (const MatrixFormat& format : kFormats) {
    for (const Sizes sizes : {Sizes{136, 72}, Sizes{5376, 1288}}) {
      const Layers layers(backend(), format, sizes, random_);
      const std::vector<Bf16> x = random_bf16(size_t{kMaxShortRows} * sizes.wide);
      const std::vector<float> gains = random_floats(sizes.hidden + 8, 1, 0.2F);
      for (const Arithmetic arithmetic : {Arithmetic::kBf16, Arithmetic::kFp16, Arithmetic::kInt8}) {
        if (arithmetic != Arithmetic::kBf16 && format.codec != Codec::kInt4) continue;
        for (const int rows : {1, 11, 16, 19, 32, 41}) {
          const auto separate = layers.run(x, gains, rows, arithmetic, false);
          ASSERT_TRUE(
              std::ranges::all_of(separate.back(), [](uint16_t bits) { return std::isfinite(to_float(Bf16{bits})); }));
          EXPECT_TRUE(layers.run(x, gains, rows, arithmetic, true) == separate)
              << "group " << format.group_size << ", width " << sizes.hidden << ", " << rows << " rows, arithmetic "
              << static_cast<int>(arithmetic);
        }
      }
    }
  }
}

}  // namespace
}  // namespace ampflash::testing
