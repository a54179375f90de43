#include <algorithm>

#include "every_backend.h"

namespace ampflash::testing {
namespace {

TEST_P(EveryBackend, ShardsTogetherGiveATokensLogitAndRank) {
  for (const auto& [vocab_size, shards] : {std::pair{200, 4}, {1001, 2}, {262144, 1}}) {
    const std::vector<TokenId> tokens{0, vocab_size - 1, vocab_size / 2, 17};
    const auto rows = static_cast<int>(tokens.size());
    const int shard_size = round_up(ceil_div(vocab_size, shards), 128);
    std::vector<float> sharded(size_t{1} * shards * rows * shard_size, 1e9F);  // the padding must not be counted
    const SampleArgs layout{.logits = sharded.data(), .shard_size = shard_size, .rows = rows, .vocab_size = vocab_size};
    std::vector<std::vector<float>> logits;
    for (int row = 0; row < rows; ++row) {
      std::vector<float>& own = logits.emplace_back(random_floats(vocab_size));
      own[vocab_size - 2] = own[tokens[row]];  // a tie counts
      for (TokenId token = 0; token < vocab_size; ++token) *layout.logit(row, token) = own[token];
    }
    const auto device_logits = put(sharded);
    const auto device_tokens = put(tokens);
    const auto out = put(std::vector<TokenRank>(size_t{1} * shards * rows, {NAN, -1}));
    RankArgs args{out.get(), device_tokens.get(), layout};
    args.sampled.logits = device_logits.get();
    int& shard = args.sampled.shard;
    for (shard = 0; shard < shards; ++shard) backend().for_cells(rows, 1, PickLogits{args});
    for (shard = 0; shard < shards; ++shard) backend().rank_tokens(args);

    const std::vector<TokenRank> found = out.read();
    for (int row = 0; row < rows; ++row) {
      const float logit = logits[row][tokens[row]];
      int rank = 0;
      for (int part = 0; part < shards; ++part) rank += found[part * rows + row].count;
      EXPECT_EQ(found[tokens[row] / shard_size * rows + row].logit, logit);
      EXPECT_EQ(rank, std::ranges::count_if(logits[row], [&](float other) { return other >= logit; }));
    }
  }
}

}  // namespace
}  // namespace ampflash::testing
