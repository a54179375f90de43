#include <gmock/gmock.h>

#include <bit>
#include <random>

#include "staging.h"

namespace ampflash::attention_test {
namespace {

using enum CacheCodec;
using enum HalfType;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class ProblemGenerator {
 public:
  explicit ProblemGenerator(int seed) : random_(seed) {}

  Problem next() {
    Problem problem{.kv_heads = one_of({1, 2, 3}),
                    .group = one_of({1, 2, 3, 8}),
                    .head_dim = one_of({40, 64, 72, 128, 200, 256, 256, 320, 512, 512}),
                    .type = one_of({kBf16, kFp16}),
                    .codec = one_of({kHalf, kHalf, kInt8, kFp8, kInt4}),
                    .window_left = one_of({-1, -1, between(0, 8), between(9, 200)}),
                    .window_right = one_of({0, 0, -1, between(1, 40)}),
                    .span_rule = one_of({SpanRule::kInsideWindow, SpanRule::kBeyondWindow}),
                    .soft_cap = one_of({0.0F, 0.0F, 3.0F, 50.0F}),
                    .score_spread = one_of({0.5F, 2.0F, 20.0F}),
                    .page_tokens = one_of({16, 32, 48, 208}),
                    .layout = one_of({Layout::kTokenMajor, Layout::kHeadMajor}),
                    .ring = coin(),
                    .row_invariant = coin(),
                    .key_splits = one_of({0, 0, 1, between(2, 40)})};
    if (problem.codec == kInt4) problem.head_dim = static_cast<int>(std::bit_ceil<unsigned>(problem.head_dim));
    problem.compact_keys = problem.head_dim == 512 && coin();
    problem.shortcuts.int8_scores = problem.int8_queries = problem.codec == kInt8 && coin();
    const bool trees = problem.window_right == 0 && coin();
    for (int left = between(1, 4); left > 0; --left) problem.sequences.push_back(sequence(trees));
    return problem;
  }

 private:
  int between(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }
  bool coin() { return between(0, 1) == 1; }

  template <typename T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  Sequence sequence(bool trees) {
    Sequence made{.rows = one_of({0, 1, between(2, 32), between(2, 32), between(33, 140)}), .id = between(0, 9999)};
    made.length = made.rows + one_of({0, between(1, 70), between(71, 400)});
    if (trees && made.rows <= kMaxTreeRows) {
      for (int row = 0; row < made.rows; ++row) made.parents.push_back(between(std::max(row - 4, -1), row - 1));
    } else if (coin()) {
      for (int first = between(0, 40); first < made.length; first = made.images.back().last + between(1, 40)) {
        made.images.push_back({first, first + between(0, 90)});
      }
    }
    return made;
  }

  std::mt19937 random_;
};

TEST_P(OnEveryDevice, RandomMixturesOfFeaturesMatchTheReference) {
  for (int seed = 0; seed < 250; ++seed) {
    EXPECT_TRUE(matches_reference(GetParam(), ProblemGenerator(seed).next())) << "seed " << seed;
  }
}

// scripts/sanitize.sh runs the tests named EveryKernel*. Their problems are small enough for compute-sanitizer, yet
// have enough key tiles to reuse every pipeline stage.
TEST_P(OnEveryDevice, EveryKernelMatchesTheReference) {
  for (const auto& [type, codec] :
       {std::pair{kBf16, kHalf}, {kFp16, kHalf}, {kBf16, kInt8}, {kFp16, kFp8}, {kBf16, kInt4}}) {
    for (const auto& [head_dim, compact] :
         {std::pair{64, false}, {128, false}, {256, false}, {512, false}, {512, true}}) {
      for (const auto& [rows, splits] : {std::pair{3, 2}, {head_dim < 512 ? 45 : 21, 1}}) {
        EXPECT_TRUE(matches_reference(GetParam(), {.sequences = {{rows, 135}},
                                                   .group = 3,
                                                   .head_dim = head_dim,
                                                   .type = type,
                                                   .codec = codec,
                                                   .compact_keys = compact,
                                                   .key_splits = splits}));
      }
    }
  }
}

TEST_P(OnEveryDevice, EveryKernelWithShortcutsStaysNearTheReference) {
  for (const auto& [type, codec] :
       {std::pair{kBf16, kHalf}, {kFp16, kHalf}, {kFp16, kInt8}, {kFp16, kFp8}, {kFp16, kInt4}}) {
    for (const bool compact : {false, true}) {
      Problem problem{.sequences = {{9, 135}},
                      .group = 8,
                      .head_dim = 512,
                      .type = type,
                      .codec = codec,
                      .compact_keys = compact,
                      .key_splits = 1};
      const Answer wanted = reference_answer(problem);
      // fp16 accumulation adds two more roundings to the tolerance.
      problem.shortcuts = {.fp16_value_sums = true};
      EXPECT_LE(worst_row_error(solve(GetParam(), problem), wanted), tolerance(type) + 0x1p-11) << problem;
      if (codec != kInt8) continue;
      // Quantizing a query to int8 moves a score by about 0.7% of the scores' standard deviation. The worst row is
      // allowed four times that.
      for (const bool fp16_sums : {false, true}) {
        problem.shortcuts = {fp16_sums, true};
        EXPECT_LE(worst_row_error(solve(GetParam(), problem), wanted), 4 * 0.007 * problem.score_spread) << problem;
      }
    }
  }
}

// The warp-specialized kernel has separate loops for 16, 32 and 64 queries, and the sequences cover each. 600 keys are
// enough to wrap its ring buffer of page numbers.
TEST_P(OnEveryDevice, EveryKernelWithSpecializedWarpsMatchesTheReference) {
  for (const CacheCodec codec : {kInt8, kInt4}) {
    for (const auto& [splits, spread] : {std::pair{1, 20.0F}, {3, 2.0F}}) {
      Problem problem{.sequences = {{1, 600, 1}, {3, 40, 2}, {13, 200, 3}, {2, 0, 4}},
                      .group = 8,
                      .head_dim = 512,
                      .type = kFp16,
                      .codec = codec,
                      .compact_keys = true,
                      .score_spread = spread,
                      .key_splits = splits,
                      .shortcuts = {.int8_scores = true},
                      .int8_queries = true};
      EXPECT_TRUE(matches_reference(GetParam(), problem));
      problem.shortcuts.fp16_value_sums = true;
      EXPECT_LE(worst_row_error(solve(GetParam(), problem), reference_answer(problem)), tolerance(kFp16) + 0x1p-11)
          << problem;
    }
  }
}

// Gemma-4-12B's global layers. With one KV head, decoding gets all of its parallelism from splitting the keys.
TEST_P(OnEveryDevice, SixteenQueryHeadsShareOneKvHead) {
  for (const CacheCodec codec : {kHalf, kInt8, kInt4}) {
    for (const bool decodes : {true, false}) {
      Problem problem{.sequences = {{1, 700, 1}, {.rows = 5, .length = 150, .id = 2, .parents = {-1, 0, 0, 1, 2}}},
                      .group = 16,
                      .head_dim = 512,
                      .codec = codec,
                      .compact_keys = true,
                      .row_invariant = decodes,
                      .shortcuts = {.int8_scores = codec == kInt8},
                      .int8_queries = codec == kInt8};
      if (!decodes) problem.sequences = {{1, 200, 1}, {35, 60, 2}};
      EXPECT_TRUE(matches_reference(GetParam(), problem));
    }
  }
}

TEST_P(OnEveryDevice, EightBitValuesKeepTheirPrecisionAtAnyScale) {
  for (const CacheCodec codec : {kInt8, kFp8}) {
    for (const float size : {1e-12F, 1e-4F, 1e12F}) {
      EXPECT_TRUE(matches_reference(GetParam(),
                                    {.sequences = {{5, 300}}, .head_dim = 256, .codec = codec, .value_size = size}));
    }
  }
}

TEST_P(OnEveryDevice, RowsThatSeeNoKeyAreZero) {
  for (const int splits : {1, 3}) {
    EXPECT_TRUE(
        matches_reference(GetParam(), {.sequences = {{4, 0}, {20, 7}, {2, 9}}, .head_dim = 256, .key_splits = splits}));
  }
}

TEST_P(OnEveryDevice, SpansCanBeTheWholeMask) {
  for (const int splits : {1, 3}) {
    EXPECT_TRUE(matches_reference(GetParam(), {.sequences = {{150, 200, 1, {{20, 90}, {100, 180}}}, {3, 40, 2}},
                                               .head_dim = 72,
                                               .span_rule = SpanRule::kOnly,
                                               .key_splits = splits}));
  }
}

TEST_P(OnEveryDevice, ManyShortSequencesBesideALongOne) {
  Problem problem{.sequences = {{300, 310}}, .kv_heads = 2, .group = 4, .head_dim = 128};
  for (int id = 1; id < 70; ++id) problem.sequences.insert(problem.sequences.begin() + id / 2, {id % 3, 5 * id, id});
  EXPECT_TRUE(matches_reference(GetParam(), problem));
}

// These 270 query tiles slightly exceed two waves of blocks on 132 SMs, or three on 82. The last wave gets the first
// sequences, which are long enough for their keys to be split.
TEST_P(OnEveryDevice, ALastWaveThatIsNotFullSplitsItsKeys) {
  Problem problem{.kv_heads = 2, .group = 33, .head_dim = 264};
  for (int id = 0; id < 135; ++id) problem.sequences.push_back({1, id < 14 ? 70 * (14 - id) : 3, id});
  EXPECT_TRUE(matches_reference(GetParam(), problem));
}

TEST_P(OnEveryDevice, AnUnsupportedCallListsEveryReason) {
  Device device(GetParam());
  AttentionArgs args = stage(device, {.sequences = {{1, 1}}});
  args.head_dim = 1024;
  args.kv_heads = 3;
  args.cache.table.page_tokens = 24;
  EXPECT_THAT([&] { device.attention(args); },
              ThrowsMessage<InvalidRequest>(
                  AllOf(HasSubstr("head size is 1024"), HasSubstr("among 3 key heads"), HasSubstr("holds 24 tokens"))));
}

}  // namespace
}  // namespace ampflash::attention_test
