// The CUDA back end may fuse consecutive matmuls, norms and RoPE into one kernel. The results must be bit-identical.
#include "cache/layout.h"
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

// Two sequences of unequal length, whose heads outnumber the warps of the fused kernel on most cards.
TEST_P(EveryBackend, FusedRopeEqualsItsOwnKernel) {
  if (GetParam() == Target::kCpu) GTEST_SKIP() << "the CPU fuses nothing";
  constexpr int kHeads = 24;
  constexpr int kKvHeads = 4;
  constexpr int kInputs = 768;
  backend().allocate_workspace({.max_rows = kMaxShortRows, .max_inputs = kInputs});
  const auto lengths = put(std::vector<int32_t>{40, 200'000});
  const auto offsets = put(std::vector<int32_t>{-7, -300});
  const auto tables = put(std::vector<int32_t>{2, 0, 3, 1});
  for (const int dim : {128, 256, 512}) {
    const bool compact = dim == 512;
    const int outputs = (kHeads + 2 * kKvHeads) * dim;
    const RandomMatrix matrix(outputs, kInputs, kSymmetricInt4, random_);
    const auto tiles = put(matrix.tiles);
    const auto x = put(random_bf16(size_t{32} * kInputs));
    const auto gains = put(random_floats(2L * dim, 1, 0.3F));
    const auto frequencies = put(random_floats(dim / 2, 0, 0.1F));
    const auto results = [&](CacheCodec codec, int rows, Arithmetic arithmetic, bool fused) {
      const CacheLayout layout({{kKvHeads, dim, 16, compact, codec}}, 262144, 16);
      const int first_rows = rows * 5 / 8;
      const auto starts = put(std::vector<int32_t>{0, first_rows, rows});
      const auto cache = put(std::vector<uint16_t>(2 * layout.block_bytes()));
      const auto projected = put(std::vector<uint16_t>(size_t{PartialSums::kMost} * rows * outputs));
      auto* q = reinterpret_cast<Bf16*>(projected.get());
      const PartialSums sums = backend().linear({q, outputs, x.get(), kInputs, rows, matrix.on(tiles), Epilogue::kBf16,
                                                 true, arithmetic, int64_t{rows} * outputs, fused});
      backend().rope({q,
                      q + int64_t{kHeads} * dim,
                      q + int64_t{kHeads + (compact ? 0 : kKvHeads)} * dim,
                      outputs,
                      kHeads,
                      kKvHeads,
                      dim,
                      gains.get(),
                      gains.get() + dim,
                      true,
                      1e-6F,
                      frequencies.get(),
                      1,
                      layout.view(0, cache.buffer.get(), tables.get()),
                      {starts.get(), lengths.get(), 2, rows, first_rows},
                      nullptr,
                      sums,
                      {.offsets = dim == 256 ? offsets.get() : nullptr}});
      std::vector<uint16_t> queries = projected.read();
      queries.resize(size_t{1} * rows * outputs);  // keep only the first partial sum, which holds the result
      return std::pair(queries, cache.read());
    };
    for (const CacheCodec codec : {CacheCodec::kHalf, CacheCodec::kFp8, CacheCodec::kInt8, CacheCodec::kInt4}) {
      if (codec == CacheCodec::kInt4 && !compact) continue;
      for (const auto& [rows, arithmetic] :
           {std::pair{13, Arithmetic::kBf16}, {32, Arithmetic::kFp16}, {16, Arithmetic::kInt8}}) {
        const auto separate = results(codec, rows, arithmetic, false);
        ASSERT_TRUE(std::ranges::any_of(separate.second, [](uint16_t bits) { return bits != 0; }));
        EXPECT_TRUE(results(codec, rows, arithmetic, true) == separate)
            << "head size " << dim << ", cache codec " << static_cast<int>(codec) << ", " << rows << " rows";
      }
    }
  }
}

}  // namespace
}  // namespace ampflash::testing
