// The mixture-of-experts operations, against references in double precision.
#include <cstring>
#include <numeric>
#include <set>

#include "random_matrix.h"
#include "references.h"

namespace ampflash::testing {
namespace {

struct Shape {
  int hidden = 200;
  int width = 72;  // with `hidden`, leaves short last groups, tiles and strips
  int experts = 10;
  int chosen = 3;
};

// The matrices of several experts, one after another on the device.
struct RandomStack {
  RandomStack(Backend& backend, int count, int outputs, int inputs, const MatrixFormat& format, bool has_order,
              std::mt19937& random) {
    const int stored_inputs = has_order ? inputs + 24 : inputs;
    std::vector<uint16_t> all_tiles;
    for (int expert = 0; expert < count; ++expert) {
      const RandomMatrix& matrix = matrices.emplace_back(outputs, stored_inputs, format, random);
      all_tiles.insert(all_tiles.end(), matrix.tiles.begin(), matrix.tiles.end());
      std::vector<int32_t> order(stored_inputs, kNoInput);
      std::iota(order.begin(), order.begin() + inputs, 0);
      if (has_order) std::ranges::shuffle(order, random);
      orders.insert(orders.end(), order.begin(), order.end());
    }
    tiles = upload(backend, all_tiles).buffer;
    device_orders = upload(backend, orders).buffer;
    first = {tiles.get(), outputs, inputs, format};
    first.ordered_inputs = has_order ? stored_inputs : 0;
    first.order = has_order ? reinterpret_cast<const int32_t*>(device_orders.get()) : nullptr;
  }

  [[nodiscard]] std::vector<RandomMatrix::Dot> times(int expert, const Bf16* x, Arithmetic arithmetic) const {
    const RandomMatrix& matrix = matrices[expert];
    std::vector<Bf16> ordered;
    for (const int32_t input : std::span(orders).subspan(size_t{1} * expert * matrix.shape.inputs, matrix.shape.inputs))
      ordered.push_back(input == kNoInput ? Bf16{} : x[input]);
    const std::vector<double> values =
        matrix.taken(ordered.data(), first.ordered_inputs > 0 ? Arithmetic::kBf16 : arithmetic);
    std::vector<RandomMatrix::Dot> dots(first.outputs);
    for (int output = 0; output < first.outputs; ++output) dots[output] = matrix.dot(output, values);
    return dots;
  }

  std::vector<RandomMatrix> matrices;
  std::vector<int32_t> orders;
  Buffer tiles;
  Buffer device_orders;
  Matrix first;
};

struct MlpResults {
  std::vector<Bf16> activated;
  std::vector<Bf16> out;
};

struct Results {
  MlpResults routed;
  MlpResults shared;
  std::vector<ExpertWeights> weights;
  int distinct;
};

class RandomBlock {
 public:
  RandomBlock(Backend& backend, Shape shape, const MatrixFormat& format, const MatrixFormat& shared_format,
              std::mt19937& random, bool has_order = false)
      : backend_(backend),
        shape_(shape),
        routed_{{{backend, shape.experts, 2 * shape.width, shape.hidden, format, has_order, random},
                 {backend, shape.experts, shape.hidden, shape.width, format, has_order, random}}},
        shared_{{{backend, 1, 2 * shape.width, shape.hidden, shared_format, false, random},
                 {backend, 1, shape.hidden, shape.width, shared_format, false, random}}},
        router_(size_t{1} * (shape.experts + 1) * shape.hidden),
        scales_(shape.experts) {
    std::normal_distribution<float> normal(0, 0.1F);
    for (Bf16& weight : router_) weight = to_bf16(normal(random));
    for (float& scale : scales_) scale = 1 + normal(random);
  }

  // Every buffer starts as NaN, so that a kernel that reads what another has yet to write is noticed.
  [[nodiscard]] Results run(const std::vector<Bf16>& x, Arithmetic arithmetic = Arithmetic::kBf16,
                            int used_rows = INT32_MAX) const {
    const int rows = static_cast<int>(x.size()) / shape_.hidden;
    const auto nans = [&](int count) { return upload(backend_, std::vector(count, kBf16Nan)); };
    const auto device_x = upload(backend_, x);
    const auto router = upload(backend_, router_);
    const auto scales = upload(backend_, scales_);
    const auto counts = upload(backend_, std::vector{used_rows, -1});
    const auto weights = upload(backend_, std::vector(rows, ExpertWeights{{NAN}, NAN}));
    const std::array buffers{nans(rows * shape_.chosen * shape_.width), nans(rows * shape_.chosen * shape_.hidden),
                             nans(rows * shape_.width), nans(rows * shape_.hidden)};
    ExpertsArgs args{.rows = rows,
                     .used_rows = counts.get(),
                     .router = {router.get(), shape_.experts, shape_.chosen, true, scales.get()},
                     .router_x = device_x.get(),
                     .routed = {device_x.get(), routed_[0].first, routed_[1].first, buffers[0].get(), buffers[1].get()},
                     .arithmetic = arithmetic,
                     .weights = weights.get(),
                     .distinct = counts.get() + 1};
    if (runs_shared(rows, arithmetic))
      args.shared = {device_x.get(), shared_[0].first, shared_[1].first, buffers[2].get(), buffers[3].get()};
    const auto workspace = nans(static_cast<int>(args.workspace_bytes() / 2));
    const auto counters = upload(backend_, std::vector<uint32_t>(args.counter_count()));
    args.workspace = workspace.buffer.get();
    args.counters = counters.get();
    backend_.experts(args);
    EXPECT_EQ(counters.read(), std::vector<uint32_t>(args.counter_count()));
    return {{buffers[0].read(), buffers[1].read()},
            {buffers[2].read(), buffers[3].read()},
            weights.read(),
            counts.read()[1]};
  }

  void expect_reference(const std::vector<Bf16>& x, Arithmetic arithmetic = Arithmetic::kBf16) const {
    const Results results = run(x, arithmetic);
    const auto rows = static_cast<int>(results.weights.size());
    std::set<int> distinct;
    bool has_near_tie = false;
    for (int row = 0; row < rows && !::testing::Test::HasFailure(); ++row) {
      SCOPED_TRACE(concat("row ", row, " of ", rows));
      const Bf16* input = &x[size_t{1} * row * shape_.hidden];
      const auto [best, shared_weight, is_near_tie] = route(input);
      has_near_tie |= is_near_tie;
      EXPECT_NEAR(results.weights[row].shared, shared_weight, 1e-4);
      // The matmuls' references are slow, so a large call has only some of its rows checked.
      const bool checks_mlps = rows < 8 || row % (rows / 4) == 0 || row == rows - 1;
      for (int place = 0; place < shape_.chosen && !is_near_tie; ++place) {
        const auto [weight, expert] = best[place];
        distinct.insert(expert);
        EXPECT_NEAR(results.weights[row].routed[place], weight, 3e-4);
        if (checks_mlps) expect_mlp(routed_, expert, input, results.routed, row * shape_.chosen + place, arithmetic);
      }
      if (checks_mlps && runs_shared(rows, arithmetic)) expect_mlp(shared_, 0, input, results.shared, row, arithmetic);
    }
    EXPECT_TRUE(has_near_tie ? results.distinct >= std::ssize(distinct) : results.distinct == std::ssize(distinct));
  }

 private:
  using Mlp = std::array<RandomStack, 2>;

  struct Route {
    std::vector<std::pair<double, int>> best;  // weight and expert
    double shared_weight;
    bool is_near_tie;  // rounding may change the choice or its order
  };

  static bool runs_shared(int rows, Arithmetic arithmetic) {
    return rows <= PartialSums::kMostRows && arithmetic == Arithmetic::kBf16;
  }

  [[nodiscard]] Route route(const Bf16* x) const {
    std::vector<std::pair<double, int>> scores(shape_.experts + 1);
    for (int expert = 0; expert <= shape_.experts; ++expert) {
      scores[expert].second = expert;
      for (int input = 0; input < shape_.hidden; ++input)
        scores[expert].first += double{to_float(x[input])} * to_float(router_[expert * shape_.hidden + input]);
    }
    Route route{{scores.begin(), scores.end() - 1}, 1 / (1 + std::exp(-scores.back().first)), false};
    std::ranges::sort(route.best, std::greater());
    double total = 0;
    for (int place = 0; place < shape_.chosen; ++place) {
      total += std::exp(route.best[place].first);
      route.is_near_tie |= place + 1 < shape_.experts && route.best[place].first - route.best[place + 1].first < 5e-4;
    }
    for (auto& [score, expert] : route.best) score = std::exp(score) / total * scales_[expert];
    return route;
  }

  // The second matmul is checked on the first one's results, so that their rounding does not count as its error.
  void expect_mlp(const Mlp& mlp, int expert, const Bf16* x, const MlpResults& results, size_t index,
                  Arithmetic arithmetic) const {
    const double of_norm = arithmetic == Arithmetic::kFp16 ? 0x1p-7 : 1e-4;
    const Bf16* activated = &results.activated[index * shape_.width];
    const auto gate_up = mlp[0].times(expert, x, arithmetic);
    for (size_t i = 0; i < gate_up.size(); i += 2) {
      const auto [gate, up] = std::pair(gate_up[i], gate_up[i + 1]);
      const double wanted = silu(gate.sum) * up.sum;
      const double error =
          of_norm * (1.1 * gate.norm * (std::abs(up.sum) + of_norm * up.norm) + std::abs(gate.sum) * up.norm);
      ASSERT_NEAR(to_float(activated[i / 2]), wanted, error + kBf16Rounding * std::abs(wanted)) << "expert " << expert;
    }
    const auto down = mlp[1].times(expert, activated, arithmetic);
    for (size_t i = 0; i < down.size(); ++i) {
      ASSERT_NEAR(to_float(results.out[index * down.size() + i]), down[i].sum,
                  of_norm * down[i].norm + kBf16Rounding * std::abs(down[i].sum))
          << "expert " << expert;
    }
  }

  Backend& backend_;
  Shape shape_;
  Mlp routed_;
  Mlp shared_;
  std::vector<Bf16> router_;
  std::vector<float> scales_;
};

bool same_bits(const Bf16* a, const Bf16* b, int count) { return std::memcmp(a, b, count * sizeof(Bf16)) == 0; }

TEST_P(EveryBackend, ExpertsMatchTheReferenceInEveryFormat) {
  const Shape shape;
  for (size_t index = 0; index < kFormats.size(); ++index) {
    SCOPED_TRACE(concat("format ", index));
    const RandomBlock block(backend(), shape, kFormats[index], kFormats[(index + 1) % kFormats.size()], random_);
    for (const int rows : {1, 43, 131}) block.expect_reference(random_bf16(size_t{1} * rows * shape.hidden));
    if (kFormats[index].codec != Codec::kInt4) continue;
    for (const Arithmetic arithmetic : {Arithmetic::kFp16, Arithmetic::kInt8})
      block.expect_reference(random_bf16(size_t{131} * shape.hidden), arithmetic);
  }
}

// The first shape has more steps along K than the pipeline has stages, and the width of Gemma's experts.
TEST_P(EveryBackend, ExpertsMatchTheReferenceAtEverySize) {
  for (const auto& [shape, rows] : {std::pair{Shape{1160, 704, 2, 1}, 2},
                                    {Shape{64, 8, 256, 8}, 16},
                                    {Shape{64, 8, 256, 8}, 700},
                                    {Shape{64, 8, 8, 8}, 17}}) {
    const RandomBlock block(backend(), shape, kSymmetricInt4, kSymmetricInt4, random_);
    for (const Arithmetic arithmetic : {Arithmetic::kBf16, Arithmetic::kInt8})
      block.expect_reference(random_bf16(size_t{1} * rows * shape.hidden), arithmetic);
  }
}

TEST_P(EveryBackend, EachExpertHasItsOwnActOrder) {
  const Shape shape;
  const RandomBlock block(backend(), shape, kAsymmetricInt4, kSymmetricInt4, random_, true);
  block.expect_reference(random_bf16(size_t{5} * shape.hidden));
  block.expect_reference(random_bf16(size_t{131} * shape.hidden), Arithmetic::kInt8);
}

TEST_P(EveryBackend, ARowsExpertsGiveTheSameBitsInAnyBatch) {
  const Shape shape;
  for (const MatrixFormat& format : kFormats) {
    const RandomBlock block(backend(), shape, format, format, random_);
    const std::vector<Bf16> x = random_bf16(size_t{128} * shape.hidden);
    const Results all = block.run(x);
    for (const auto& [first, rows] : {std::pair{127, 1}, {3, 16}, {70, 29}}) {
      const Results some = block.run({&x[first * shape.hidden], x.data() + (first + rows) * shape.hidden});
      const int routed_row = shape.chosen * shape.hidden;
      EXPECT_TRUE(same_bits(some.routed.out.data(), &all.routed.out[first * routed_row], rows * routed_row));
      EXPECT_TRUE(same_bits(some.shared.out.data(), &all.shared.out[first * shape.hidden], rows * shape.hidden));
      EXPECT_EQ(some.weights[0].routed, all.weights[first].routed);
    }
  }
}

TEST_P(EveryBackend, UnusedRowsAreNotRouted) {
  const Shape shape{.experts = 64};
  const RandomBlock block(backend(), shape, kSymmetricInt4, kSymmetricInt4, random_);
  for (const int rows : {16, 40}) {
    std::vector<Bf16> x = random_bf16(size_t{1} * rows * shape.hidden);
    std::fill(x.end() - shape.hidden, x.end(), kBf16Nan);
    const Results results = block.run(x, Arithmetic::kBf16, 1);
    EXPECT_EQ(results.distinct, shape.chosen);
    const auto is_written = [](Bf16 value) { return value.bits != kBf16Nan.bits; };
    EXPECT_EQ(std::ranges::count_if(results.routed.out, is_written), shape.chosen * shape.hidden);
    for (const ExpertWeights& weights : std::span(results.weights).subspan(1))
      EXPECT_EQ(weights.routed, (std::array<float, kMaxChosenExperts>{}));
  }
}

TEST_P(EveryBackend, ExpertsLetANanSpoilItsOwnRowAlone) {
  const Shape shape{.experts = 64};
  const RandomBlock block(backend(), shape, kSymmetricInt4, kSymmetricInt4, random_);
  for (const int rows : {16, 40}) {
    std::vector<Bf16> x = random_bf16(size_t{1} * rows * shape.hidden);
    const Results clean = block.run(x);
    std::fill(x.end() - shape.hidden, x.end(), kBf16Nan);
    const Results spoiled = block.run(x);
    const int size = (rows - 1) * shape.hidden;
    EXPECT_TRUE(same_bits(spoiled.routed.out.data(), clean.routed.out.data(), shape.chosen * size));
    EXPECT_TRUE(same_bits(spoiled.shared.out.data(), clean.shared.out.data(), size));
  }
}

TEST_P(EveryBackend, ExpertOutputsAreWeighedNormedAndAdded) {
  constexpr size_t kWidth = 2816;
  constexpr int kChosen = 7;
  std::vector<Bf16> routed = random_bf16(2 * kChosen * kWidth);
  std::fill_n(routed.end() - kWidth, kWidth, kBf16Nan);
  const std::vector<Bf16> shared = random_bf16(2 * kWidth);
  const std::vector<ExpertWeights> weights{{{1, 2, 3, 4, 5, 6, 7}, 0.5F}, {{0.1F, 0.2F, 0.3F, 0.2F, 0.1F, 0.1F, 0}, 1}};
  const std::vector<float> residual = random_floats(2 * kWidth);
  std::vector<std::vector<float>> gains;
  std::vector<DeviceArray<float>> on_device;
  on_device.reserve(5);
  for (int i = 0; i < 5; ++i) on_device.push_back(put(gains.emplace_back(random_floats(kWidth, 1, 0.2F))));
  const auto device_routed = put(routed);
  const auto device_shared = put(shared);
  const auto device_weights = put(weights);
  for (const bool has_norms : {false, true}) {
    const ExpertOutputs outputs{device_routed.get(),
                                kChosen * kWidth,
                                kChosen,
                                device_shared.get(),
                                kWidth,
                                device_weights.get(),
                                has_norms ? on_device[0].get() : nullptr,
                                has_norms ? on_device[1].get() : nullptr};
    const auto sums = put(std::vector(4 * kWidth, kBf16Nan));
    const auto normed = put(std::vector(6 * kWidth, kBf16Nan));
    const auto stream = put(residual);
    backend().sum_experts({sums.get(), outputs, 2, kWidth});
    backend().expert_norm(
        {{.normed = normed.get(),
          .residual = stream.get(),
          .rows = 2,
          .width = kWidth,
          .next_norm = on_device[2].get(),
          .epsilon = kNormEpsilon},
         outputs,
         {{{normed.get() + 2 * kWidth, on_device[3].get()}, {normed.get() + 4 * kWidth, on_device[4].get()}}}});
    const auto expect_row = [](const std::vector<Bf16>& got, size_t row, const std::vector<double>& wanted,
                               double slack) {
      for (size_t i = 0; i < kWidth; ++i)
        ASSERT_NEAR(to_float(got[row * kWidth + i]), wanted[i], kBf16Rounding * std::abs(wanted[i]) + slack) << row;
    };
    for (size_t row = 0; row < 2; ++row) {
      std::array<std::vector<double>, 2> parts{std::vector<double>(kWidth), std::vector<double>(kWidth)};
      for (size_t i = 0; i < kWidth; ++i) {
        for (size_t place = 0; place < kChosen - row; ++place)
          parts[0][i] += weights[row].routed[place] * to_float(routed[(row * kChosen + place) * kWidth + i]);
        parts[1][i] = weights[row].shared * to_float(shared[row * kWidth + i]);
      }
      for (size_t part = 0; part < 2 && has_norms; ++part) {
        expect_row(sums.read(), 2 * row + part, parts[part], 1e-4);
        parts[part] = rms_normed(parts[part], gains[part].data());
      }
      std::vector<double> total(kWidth);
      std::ranges::transform(parts[0], parts[1], total.begin(), std::plus());
      if (!has_norms) expect_row(sums.read(), row, total, 1e-4);
      for (size_t i = 0; i < kWidth; ++i) total[i] += residual[row * kWidth + i];
      for (size_t copy = 0; copy < 3; ++copy) {
        const std::vector<double> wanted = rms_normed(total, gains[2 + copy].data());
        // The CPU rounds the sum to bf16 before it adds the residual.
        expect_row(normed.read(), 2 * copy + row, wanted, 4 * kBf16Rounding);
      }
    }
  }
}

}  // namespace
}  // namespace ampflash::testing
