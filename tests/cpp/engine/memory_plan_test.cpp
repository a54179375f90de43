#include "cache/memory_plan.h"

#include <gmock/gmock.h>

#include "core/errors.h"

namespace ampflash {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr int64_t kGiB = 1L << 30;
constexpr int kPositions = 262144;

// The KV cache layout of Gemma-4-31B with RedHatAI's first DFlash drafter, on one of two tensor-parallel ranks.
CacheLayout gemma_layout() {
  std::vector<CachedLayer> layers(50, {8, 256, 1024});
  layers.insert(layers.end(), 10, {2, 512, 0, true});
  layers.insert(layers.end(), 5, {8, 256, 0});
  return {layers, kPositions + 8, 2048};
}

MemoryPlan plan(const MemoryOptions& options, int64_t second_card_free = 23 * kGiB) {
  return plan_memory({{"card 0", false, 24 * kGiB, 23 * kGiB}, {"card 1", false, 24 * kGiB, second_card_free}}, options,
                     {11 * kGiB, kGiB / 2, kPositions, 128, 8, 256}, gemma_layout());
}

TEST(CacheLayout, KindsOfLayerShareOneBlockSize) {
  const CacheLayout layout = gemma_layout();
  EXPECT_EQ(layout.block_bytes(), 32 * 400 * 1024);  // 32 tokens of the sliding layers, at 400 KiB each
  EXPECT_EQ(layout.groups()[1].token_bytes, (25 + 40) * 1024);
  EXPECT_EQ(layout.groups()[1].page_tokens, 192);
  EXPECT_EQ(layout.groups()[0].peak_pages(kPositions, 1), 33);
}

// Qwen3.5-27B with DFlash2's windows or with its MTP layer.
TEST(CacheLayout, RecurrentStatesAndLongContextsWasteLittle) {
  for (const CacheCodec codec : {CacheCodec::kHalf, CacheCodec::kInt8, CacheCodec::kInt4}) {
    for (const int ranks : {1, 2}) {
      for (const int lookahead : {1, 4, 8, 32}) {
        SCOPED_TRACE(concat(static_cast<int>(codec), ", ", ranks, " ranks, lookahead ", lookahead));
        const DeltaNetShape shape{16 / ranks, 48 / ranks};
        const CachedLayer full{4 / ranks, 256, 0, false, codec};
        std::vector layers(48, CachedLayer::recurrent(shape));
        layers.insert(layers.end(), lookahead == 4 ? 17 : 16, full);
        if (lookahead > 4) layers.insert(layers.end(), 5, {8 / ranks, 128, 2048});
        const CacheLayout layout(layers, kPositions, 2048, lookahead);
        EXPECT_EQ(layout.groups()[0].page_tokens * layout.groups()[0].token_bytes, layout.block_bytes());
        EXPECT_LT(layout.state().blocks * layout.block_bytes(),
                  1.08 * 48 * shape.state_bytes(layout.state().log_tokens));
        EXPECT_LT(layout.peak_blocks(1, 1) * layout.block_bytes(), (lookahead < 32 ? 200 : 270) * (1 << 20) / ranks);
      }
    }
  }
}

TEST(MemoryPlan, TakesTheLongestContextThatFits) {
  const MemoryPlan found = plan({.utilization = 0.92});
  EXPECT_LE(found.weight_bytes + found.activation_bytes + found.cache_bytes, found.budget_bytes);
  EXPECT_LT(found.budget_bytes, 0.92 * 24 * kGiB);
  // The sliding layers take about 1,280 tokens at 400 KiB. The rest of the cache holds context at 65 KiB a token.
  const double tokens = static_cast<double>(found.cache_bytes - 1280 * 400 * 1024L) / (65 * 1024);
  EXPECT_NEAR(found.max_model_len, tokens, 0.03 * tokens);
  EXPECT_NO_THROW(plan({found.max_model_len, 0.92}));
  EXPECT_THAT([&] { plan({found.max_model_len + 1, 0.92}); },
              ThrowsMessage<Error>(HasSubstr(concat("--max-model-len to ", found.max_model_len))));
}

TEST(MemoryPlan, LeavesADesktopRoomToGrow) {
  const auto budget = [](int64_t free, int64_t spare, double utilization) {
    const Device card{.name = "card 0", .total_bytes = 24 * kGiB, .free_bytes = free, .spare_bytes = spare};
    return plan_memory({card}, {.utilization = utilization}, {11 * kGiB, kGiB / 2, kPositions, 128, 8, 256},
                       gemma_layout())
        .budget_bytes;
  };
  EXPECT_EQ(budget(20 * kGiB, kGiB, 0.92), 19 * kGiB - kGiB / 4);
  EXPECT_EQ(budget(20 * kGiB, kGiB, 63.0 / 64), 20 * kGiB - 3 * kGiB / 8 - kGiB / 4);
  EXPECT_EQ(budget(20 * kGiB, kGiB, 1), 20 * kGiB - kGiB / 4);
  // The default utilization of 0.92 already leaves enough free for a small desktop, so nothing more is subtracted.
  EXPECT_EQ(budget(23 * kGiB, kGiB, 0.92), budget(23 * kGiB, 0, 0.92));
  EXPECT_THAT([&] { budget(12 * kGiB, kGiB, 0.92); },
              ThrowsMessage<Error>(HasSubstr("12.00 GiB free, of which 1.00 GiB is left for the desktop")));
}

TEST(MemoryPlan, NamesWhatBindsIt) {
  EXPECT_THAT([] { plan({}, 8 * kGiB); },
              ThrowsMessage<Error>(AllOf(HasSubstr("11.00 GiB for weights"), HasSubstr("card 1 has 8.00 GiB free"))));
  EXPECT_THAT([] { plan({.utilization = 0.5}); }, ThrowsMessage<Error>(HasSubstr("--gpu-memory-utilization is 0.5")));
  EXPECT_THAT([] { plan({.limit_bytes = 12 * kGiB}); }, ThrowsMessage<Error>(HasSubstr("--gpu-memory-limit is 12.00")));
  EXPECT_THAT([] { plan({.cache_bytes = 1000}); }, ThrowsMessage<Error>(HasSubstr("--kv-cache-memory-bytes is 1000")));
  EXPECT_THAT([] { plan({.cache_bytes = 20 * kGiB}); }, ThrowsMessage<Error>(HasSubstr("20.00 GiB for --kv-cache")));
}

}  // namespace
}  // namespace ampflash
