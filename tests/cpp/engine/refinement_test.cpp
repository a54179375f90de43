// An LM head in two halves: int4 weights give rough logits, and their remainders refine the logits that matter.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <ranges>

#include "every_backend.h"
#include "weights/rounding.h"

namespace ampflash::testing {
namespace {

constexpr MatrixFormat kFormat = rounded_format(Codec::kInt4);

// A random LM head, stored as int4 weights plus their int4 quantization error. Its rows repeat after kPeriod tokens.
struct Table {
  static constexpr int kPeriod = 5 * kStripOutputs;

  Table(const std::vector<Bf16>& weights, int tokens, int width)
      : shape{nullptr, round_up(tokens, kStripOutputs), width, kFormat},
        coarse(shape.bytes() / 2),
        remainders(shape.outputs * Remainders{nullptr, width}.row_bytes()) {
    const Remainders layout{nullptr, width};
    for (int64_t token = 0; token < std::min(kPeriod, shape.outputs); ++token) {
      std::vector<uint32_t> pairs(size_t{64} * shape.steps());
      std::memcpy(pairs.data(), &weights[token * width], sizeof(Bf16) * width);
      round_remainders(pairs, layout, &remainders[token * layout.row_bytes()]);
      for (int64_t step = 0; step < shape.steps(); ++step) {
        const RoundedGroup group = round_coarse_group(std::span(pairs).subspan(64 * step), static_cast<int>(step));
        uint16_t* tile = &coarse[(token / kStripOutputs * shape.steps() + step) * kFormat.tile_bytes() / 2];
        const int64_t column = token % kStripOutputs;
        for (int64_t row = 0; row < kTileWordRows; ++row)
          std::memcpy(tile + 2 * (row * kStripOutputs + column), &group.words[row], 4);
        tile[kTileCodeBytes / 2 + column] = group.scale.bits;
      }
    }
    const auto repeat = [](auto& values, size_t period) {
      for (size_t i = period; i < values.size(); ++i) values[i] = values[i - period];
    };
    repeat(coarse, kPeriod / kStripOutputs * shape.strip_bytes() / 2);
    repeat(remainders, kPeriod * layout.row_bytes());
  }

  [[nodiscard]] Matrix on(const DeviceArray<uint16_t>& tiles) const {
    return {tiles.buffer.get(), shape.outputs, shape.inputs, kFormat};
  }

  Matrix shape;
  std::vector<uint16_t> coarse;
  std::vector<std::byte> remainders;
};

TEST_P(EveryBackend, EmbedAddsTheRemainders) {
  constexpr int kWidth = 584;
  const std::vector<Bf16> weights = random_bf16(size_t{Table::kPeriod} * kWidth);
  const Table table(weights, Table::kPeriod, kWidth);
  const std::vector<TokenId> tokens{0, 127, 128, 639};
  const auto coarse = put(table.coarse);
  const auto remainders = put(table.remainders);
  const auto device_tokens = put(tokens);
  const auto device_out = put(std::vector<Bf16>(tokens.size() * kWidth, kBf16Nan));
  backend().embed({device_out.get(), device_tokens.get(), 4, table.on(coarse), 0, {remainders.get(), kWidth}});
  const std::vector<Bf16> out = device_out.read();
  double squares = 0;
  for (size_t i = 0; i < out.size(); ++i) {
    squares += std::pow(to_float(out[i]) - to_float(weights[size_t{kWidth} * tokens[i / kWidth] + i % kWidth]), 2);
  }
  // A group's largest weight is about 2.8, so an 8-bit step is 2.8 / 128.
  // Rounding to it has an RMS error of step / sqrt(12).
  EXPECT_LT(std::sqrt(squares / static_cast<double>(out.size())), 1.5 * 2.8 / 128 / std::sqrt(12));
}

// A head's logits, with `offsets` added to give different logits to tokens with equal weights.
struct Head {
  Head(Backend& backend, const std::vector<Bf16>& weights, int tokens, int width)
      : table(weights, tokens, width),
        coarse(upload(backend, table.coarse)),
        remainders(upload(backend, table.remainders)),
        tokens(tokens),
        stride(table.shape.outputs) {}

  [[nodiscard]] std::vector<float> rough(const std::vector<Bf16>& x, const std::vector<float>& offsets) const {
    const auto device_x = upload(*coarse.backend, x);
    const auto logits = upload(*coarse.backend, std::vector<float>(rows_of(x) * stride, NAN));
    coarse.backend->linear({logits.get(), stride, device_x.get(), table.shape.inputs, rows_of(x), table.on(coarse),
                            Epilogue::kFloat, true});
    std::vector<float> found = logits.read();
    std::ranges::transform(offsets, found, found.begin(), std::plus{});
    return found;
  }

  // Returns the logits after refinement. Empty `settings` select a drafter's refinement.
  [[nodiscard]] std::vector<float> refined(const std::vector<float>& rough, const std::vector<Bf16>& x,
                                           const std::vector<SamplingRow>& settings, float cap = 0) const {
    const auto device_x = upload(*coarse.backend, x);
    const auto logits = upload(*coarse.backend, rough);
    const auto rows = upload(*coarse.backend, settings.empty() ? std::vector<SamplingRow>(1) : settings);
    coarse.backend->refine_logits({logits.get(),
                                   device_x.get(),
                                   rows_of(x),
                                   table.on(coarse),
                                   {remainders.get(), table.shape.inputs},
                                   tokens,
                                   settings.empty() ? nullptr : rows.get(),
                                   cap});
    return logits.read();
  }

  [[nodiscard]] std::vector<float> fully_refined(const std::vector<float>& rough, const std::vector<Bf16>& x) const {
    return refined(rough, x, std::vector<SamplingRow>(rows_of(x), {.top_count = 1}));
  }

  [[nodiscard]] int rows_of(const std::vector<Bf16>& x) const {
    return static_cast<int>(x.size()) / table.shape.inputs;
  }
  [[nodiscard]] std::span<const float> row(const std::vector<float>& all, int64_t index) const {
    return std::span(all).subspan(index * stride, tokens);
  }

  Table table;
  DeviceArray<uint16_t> coarse;
  DeviceArray<std::byte> remainders;
  int tokens;
  int64_t stride;
};

// The tokens that top-k sampling keeps, ties included, with their logits.
std::map<TokenId, float> kept(std::span<const float> logits, int top_k, float cap = 0) {
  std::vector<float> capped(logits.size());
  std::ranges::transform(logits, capped.begin(), [&](float logit) { return scale_and_cap(logit, 1, cap); });
  std::vector<float> ranked = capped;
  std::ranges::nth_element(ranked, ranked.begin() + top_k - 1, std::greater{});
  std::map<TokenId, float> found;
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (capped[token] >= ranked[top_k - 1]) found[token] = logits[token];
  }
  return found;
}

int count_differences(std::span<const float> some, std::span<const float> others) {
  return std::transform_reduce(some.begin(), some.end(), others.begin(), 0, std::plus{}, std::not_equal_to{});
}

TEST_P(EveryBackend, RefinementGivesExactLogitsToTheTokensThatSamplingCanSee) {
  constexpr int kRows = 19;
  std::vector<SamplingRow> settings(kRows);
  settings[0] = settings[2] = settings[17] = {.temperature = 1, .top_k = 64};
  settings[5] = {.temperature = 1, .top_k = 7};
  const std::array wanting_all{1, 3, 9, 12, 18};
  settings[1] = {.temperature = 1};
  settings[3] = {.temperature = 1, .top_k = 65};
  settings[9] = {.mask = 0};
  settings[12] = {.top_count = 1};
  settings[18].penalties.count = 1;
  for (const auto& [tokens, width] : {std::pair{100, 8}, {1100, 5376}, {140'001, 136}}) {
    SCOPED_TRACE(concat(tokens, " x ", width));
    const std::vector<Bf16> weights = random_bf16(size_t{Table::kPeriod} * width);
    const std::vector<Bf16> x = random_bf16(size_t{kRows} * width);
    const Head head(backend(), weights, tokens, width);
    // The third row favours low ids, as real models do.
    const float spread = 2 * std::sqrt(static_cast<float>(width));
    std::vector<float> offsets = random_floats(kRows * head.stride, 0, spread);
    for (int token = 0; token < std::min(tokens, 2000); ++token) offsets[2 * head.stride + token] += 5 * spread;
    const std::vector<float> rough = head.rough(x, offsets);
    const std::vector<float> full = head.fully_refined(rough, x);
    const std::vector<float> chosen = head.refined(rough, x, settings);
    const std::vector<float> drafted = head.refined(rough, x, {});

    for (int64_t row = 0; row < kRows; ++row) {
      SCOPED_TRACE(concat("row ", row));
      std::vector<double> exact(Table::kPeriod);
      for (size_t i = 0; i < weights.size(); ++i)
        exact[i / width] += to_float(weights[i]) * to_float(x[row * width + i % width]);
      for (int64_t token = 0; token < head.stride; ++token) {
        const int64_t i = row * head.stride + token;
        if (token >= tokens) {
          ASSERT_EQ(full[i], rough[i]);
          continue;
        }
        // Without refinement, the error would be about 0.15 * sqrt(width).
        ASSERT_NEAR(full[i], exact[token % Table::kPeriod] + offsets[i], 0.04 * std::sqrt(width)) << "token " << token;
        ASSERT_TRUE(chosen[i] == rough[i] || chosen[i] == full[i]) << "token " << token;
      }
      for (const auto& [token, logit] : kept(head.row(rough, row), kDrafterSeeds))
        EXPECT_NEAR(head.row(drafted, row)[token], head.row(full, row)[token], 1e-3);
      EXPECT_LE(count_differences(head.row(drafted, row), head.row(rough, row)), 1.2 * kDrafterSeeds);
      if (std::ranges::count(wanting_all, row) > 0) {
        EXPECT_EQ(count_differences(head.row(chosen, row), head.row(full, row)), 0);
        continue;
      }
      const int top_k = std::max(1, settings[row].top_k);
      EXPECT_EQ(kept(head.row(chosen, row), top_k), kept(head.row(full, row), top_k));
      EXPECT_LE(count_differences(head.row(chosen, row), head.row(rough, row)), 30 + 6 * top_k);
    }

    const std::vector<float> alone = head.refined({&rough[17 * head.stride], &rough[18 * head.stride]},
                                                  {&x[size_t{17} * width], &x[size_t{18} * width]}, {settings[17]});
    EXPECT_EQ(count_differences(head.row(alone, 0), head.row(chosen, 17)), 0);
  }
}

// An adversarial LM head. In each group, the likeliest token has one huge weight, whose input is zero. Its other
// weights are so small beside it that int4 rounds them to zero, so its rough logit is far too low.
TEST_P(EveryBackend, RefinementFindsALikelyTokenThatTheCoarseHalfMisranks) {
  constexpr int kWidth = 1024;
  constexpr int kRows = 16;
  std::vector<Bf16> weights = random_bf16(size_t{Table::kPeriod} * kWidth);
  std::vector<Bf16> x = random_bf16(size_t{kRows} * kWidth);
  for (int i = 0; i < kRows * kWidth; ++i) {
    const bool is_large = i % Remainders::kGroupSize == 0;
    if (is_large) x[i] = {};
    // Token r is the likeliest in row r: every 40th weight is small and has the sign of its input.
    weights[i] = to_bf16(is_large ? 1280 : i % 40 == 1 ? std::copysign(10.0F, to_float(x[i])) : 0);
  }
  const Head head(backend(), weights, Table::kPeriod, kWidth);
  std::vector<float> offsets(kRows * head.stride);
  for (int i = 0; i < kRows * kRows; ++i)
    offsets[i / kRows * head.stride + i % kRows] = i / kRows == i % kRows ? 0 : -1e3;
  const std::vector<float> rough = head.rough(x, offsets);
  const std::vector<float> chosen = head.refined(rough, x, std::vector<SamplingRow>(kRows));
  int misranked = 0;
  for (TokenId row = 0; row < kRows; ++row) {
    misranked += kept(head.row(rough, row), 256).contains(row) ? 0 : 1;
    EXPECT_EQ(kept(head.row(chosen, row), 1).begin()->first, row);
  }
  EXPECT_GE(misranked, 3);
}

TEST_P(EveryBackend, RefinementCoversTheTokensThatTieUnderTheSoftCap) {
  constexpr int kWidth = 128;
  constexpr float kCap = 30;
  const std::vector<Bf16> x = random_bf16(size_t{2} * kWidth);
  const Head head(backend(), random_bf16(size_t{Table::kPeriod} * kWidth), 5000, kWidth);
  const std::vector<float> rough = head.rough(x, random_floats(2 * head.stride, 0, 150));
  const std::vector<float> chosen = head.refined(rough, x, {{}, {.temperature = 1, .top_k = 5}}, kCap);
  const std::vector<float> full = head.fully_refined(rough, x);
  for (const auto& [row, top_k] : {std::pair{0, 1}, {1, 5}}) {
    EXPECT_GT(kept(head.row(full, row), top_k, kCap).size(), 100U);
    EXPECT_EQ(kept(head.row(chosen, row), top_k, kCap), kept(head.row(full, row), top_k, kCap));
  }
}

}  // namespace
}  // namespace ampflash::testing
