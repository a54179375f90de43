// Shapes, masks and splits at which attention kernels tend to go wrong. Other engines have had bugs at most of them.
#include <algorithm>

#include "staging.h"

namespace ampflash::attention_test {
namespace {

TEST_P(OnEveryDevice, HeadsOf512RunWithAnyNumberOfRows) {
  for (const int rows : {1, 16, 65}) {
    EXPECT_TRUE(matches_reference(GetParam(), {.sequences = {{rows, 65}}, .kv_heads = 4, .group = 8, .head_dim = 512}));
  }
}

TEST_P(OnEveryDevice, ANonCausalWindowIsRightWithFewerQueriesThanKeys) {
  for (const int rows : {17, 300}) {
    for (const int splits : {1, 7}) {
      EXPECT_TRUE(matches_reference(GetParam(), {.sequences = {{rows, 4096}},
                                                 .group = 2,
                                                 .head_dim = 256,
                                                 .window_left = 332,
                                                 .window_right = 332,
                                                 .key_splits = splits}));
    }
  }
}

TEST_P(OnEveryDevice, UnusedSlotsOfTheLastPageStayOutOfTheSoftmax) {
  const Answer answer = solve(GetParam(), {.sequences = {{1, 17}},
                                           .head_dim = 256,
                                           .window_right = -1,
                                           .data = Data::kZeroQueriesAndUnitValues,
                                           .page_tokens = 64});
  EXPECT_EQ(answer.out, std::vector<double>(256, 1));
}

TEST_P(OnEveryDevice, EightBitVerificationIsRightAsTheWindowFills) {
  for (const CacheCodec codec : {CacheCodec::kInt8, CacheCodec::kFp8}) {
    // `score_spread` is the scores' standard deviation. At head size 256, 16 corresponds to a softmax scale of 1.
    Problem problem{.group = 2,
                    .head_dim = 256,
                    .codec = codec,
                    .window_left = 1023,
                    .score_spread = 16,
                    .ring = true,
                    .row_invariant = true};
    for (int length = 1020; length <= 1100; ++length) problem.sequences.push_back({8, length, length});
    EXPECT_TRUE(matches_reference(GetParam(), problem));
  }
}

TEST_P(OnEveryDevice, MoreSplitsThanKeyTilesGiveNoNan) {
  Problem problem{.head_dim = 64};
  for (int length = 1; length <= 600; ++length) problem.sequences.push_back({1, length, length});
  const Answer wanted = reference_answer(problem);
  Device device(GetParam());
  AttentionArgs args = stage(device, problem);
  args.row_invariant = true;
  for (const int splits : {0, 1, 5, 64}) {
    args.key_splits = splits;
    device.attention(args);
    EXPECT_LE(worst_row_error(read_answer(device, args), wanted), tolerance(problem.type)) << splits << " splits";
  }
}

TEST_P(OnEveryDevice, SplitsThatMergeInPlaceMayBeEmptyAndRunAgain) {
  for (const CacheCodec codec : {CacheCodec::kHalf, CacheCodec::kInt8}) {
    for (const int head_dim : {136, 256}) {
      const Problem problem{.sequences = {{16, 1040}, {1, 1}, {5, 70}},
                            .group = 2,
                            .head_dim = head_dim,
                            .codec = codec,
                            .window_left = 1023};
      const Answer wanted = reference_answer(problem);
      Device device(GetParam());
      AttentionArgs args = stage(device, problem);
      for (const int splits : {12, 2, 7, 13, 12}) {
        args.key_splits = splits;
        device.attention(args);
        EXPECT_LE(worst_row_error(read_answer(device, args), wanted), tolerance(problem.type)) << splits << " splits";
      }
    }
  }
}

TEST_P(OnEveryDevice, VerificationIsRightAtDepth) {
  EXPECT_TRUE(matches_reference(GetParam(), {.sequences = {{2, 50000}},
                                             .group = 8,
                                             .head_dim = 512,
                                             .compact_keys = true,
                                             .page_tokens = 400,
                                             .row_invariant = true}));
}

}  // namespace
}  // namespace ampflash::attention_test
