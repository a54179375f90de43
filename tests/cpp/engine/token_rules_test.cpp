#include "scheduler/token_rules.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <ranges>

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr int kVocabSize = 8;
constexpr TokenId kStop = 0;

// A test grammar in which token ids must increase, and the stop token is always allowed. It throws on token 6.
class Rising final : public Grammar {
 public:
  void write_mask(std::span<uint32_t> mask) override { mask[0] = (0xfeU << tokens.back() & 0xffU) | 1U << kStop; }
  void advance(TokenId token) override {
    if (token == 6) throw InvalidRequest("six");
    EXPECT_GT(token, tokens.back());
    tokens.push_back(token);
  }
  void retreat() override { tokens.pop_back(); }

  std::vector<TokenId> tokens{0};
};

struct Ruled {
  explicit Ruled(int min_tokens = 0)
      : rules({.prompt = {1}, .min_tokens = min_tokens, .stop_tokens = {kStop}, .grammar = grammar}, kVocabSize, 100) {}

  std::vector<uint32_t> masks(const std::vector<TokenId>& tokens, const std::vector<uint32_t>& ancestors,
                              TokenRules::Deadline deadline = TokenRules::Deadline::max()) {
    RuleLists lists{std::vector<uint32_t>(1 + tokens.size())};
    rules.write_masks({1, tokens, ancestors}, lists, deadline);
    return {lists.masks.begin() + 1, lists.masks.end()};
  }

  std::shared_ptr<Rising> grammar = std::make_shared<Rising>();
  TokenRules rules;
};

TEST(TokenRules, EachDraftGetsTheMaskOfItsOwnPath) {
  Ruled ruled;
  ruled.rules.note(2);
  // The draft tree, as parent -> children: 2 -> {3 -> {5, 1 -> 4}, 4, stop}.
  EXPECT_EQ(ruled.masks({2, 3, 4, 5, 1, 4, kStop}, {0b1, 0b11, 0b101, 0b1011, 0b10011, 0b110011, 0b1000001}),
            (std::vector<uint32_t>{0xf9, 0xf1, 0xe1, 0xc1, 0, 0, 0}));
  EXPECT_EQ(ruled.grammar->tokens, (std::vector{0, 2}));
}

TEST(TokenRules, MinTokensHoldsTheStopBackUnlessNothingElseIsLeft) {
  EXPECT_EQ(Ruled(2).masks({1, 3, 7, 4}, {0b1, 0b11, 0b101, 0b1011}), (std::vector<uint32_t>{0xfe, 0xf0, 0x01, 0xe1}));
}

TEST(TokenRules, AGrammarThatGivesUpIsRemembered) {
  Ruled ruled;
  ruled.masks({1, 6}, {0b1, 0b11});
  EXPECT_EQ(ruled.rules.failure(), "six");
}

TEST(TokenRules, PastTheDeadlineOnlyTheFirstRowIsCovered) {
  Ruled ruled;
  ruled.masks({1, 3}, {0b1, 0b11});
  EXPECT_TRUE(ruled.rules.covers(1));
  EXPECT_EQ(ruled.masks({1, 3}, {0b1, 0b11}, TokenRules::Deadline::min()), (std::vector<uint32_t>{0xff, 0}));
  EXPECT_TRUE(ruled.rules.covers(0));
  EXPECT_FALSE(ruled.rules.covers(1));
}

TEST(TokenRules, ThePromptAndTheBiasesAreListedOnceAndInOrder) {
  const TokenRules rules({.prompt = {7, 2, 7, 4}, .logit_bias = {{5, 1}, {2, -1}}, .repetition_penalty = 2}, 8, 100);
  RoundInput input;
  RuleLists lists;
  rules.describe(input, lists);
  std::vector<std::tuple<TokenId, bool, float>> listed;
  listed.reserve(lists.seen.size());
  for (const SeenToken& seen : lists.seen) listed.emplace_back(seen.token, seen.in_prompt, seen.bias);
  EXPECT_EQ(listed, (decltype(listed){{2, true, -1}, {4, true, 0}, {5, false, 1}, {7, true, 0}}));
}

// A test grammar in which each token id must differ from the previous one by at least 2.
class Leaping final : public Grammar {
 public:
  static uint32_t after(TokenId token) { return ~(7U << token >> 1) & 0xfeU; }

  void write_mask(std::span<uint32_t> mask) override { mask[0] = after(last_); }
  bool allows(TokenId token) override { return (after(last_) >> token & 1U) != 0; }
  void advance(TokenId token) override { last_ = token; }
  void retreat() override { ADD_FAILURE() << "a check needs no drafts"; }
  [[nodiscard]] bool rarely_refuses() const override { return true; }

 private:
  TokenId last_ = 4;
};

// A fake model: returns the allowed token that it likes best at `position`. It rarely picks the stop token.
TokenId favourite(uint64_t seed, int position, uint32_t mask) {
  const auto score = [&](TokenId token) {
    return (mask >> token & 1U) == 0 ? -INFINITY : gumbel_noise(seed, position, token) - (token == kStop ? 1.0F : 0.0F);
  };
  return std::ranges::max(std::views::iota(0, kVocabSize), {}, score);
}

// The reference. The first token is sampled under the grammar's mask. Each later one is sampled without it, and again
// under the mask if the grammar refuses it.
std::vector<TokenId> reply_token_by_token(const Request& request, uint32_t allowed) {
  std::vector<TokenId> reply;
  while (reply.empty() || reply.back() != kStop) {
    const int position = 1 + static_cast<int>(reply.size());
    const uint32_t free = position <= request.min_tokens ? allowed & ~1U : allowed;
    const uint32_t masked = free & Leaping::after(reply.empty() ? 4 : reply.back());
    const TokenId token = favourite(request.seed, position, free);
    const bool is_kept = !reply.empty() && (token == kStop || (masked >> token & 1U) != 0);
    reply.push_back(is_kept ? token : favourite(request.seed, position, masked));
  }
  return reply;
}

// Generates a reply with simulated speculative decoding. Each round accepts a random number of drafts, and half of the
// time the next round is queued before this one's tokens are read.
std::vector<TokenId> reply_in_rounds(const Request& request, std::mt19937& random) {
  TokenRules rules(request, kVocabSize, 1000);
  std::vector<TokenId> reply;
  int position = 1;
  const auto sample = [&](bool behind) {
    RoundInput input{.behind = behind, .max_drafts = reply.empty() ? 0 : static_cast<int>(random() % 6)};
    RuleLists lists;
    reply.empty() ? rules.describe_first(input, lists) : rules.describe(input, lists);
    EXPECT_LE(lists.masks.size(), 2);
    std::vector<TokenId> tokens;
    for (int row = 0; row <= input.max_drafts; ++row, ++position) {
      const int mask = input.mask_at(position);
      tokens.push_back(favourite(request.seed, position, mask == kNoMask ? ~0U : lists.masks.at(mask)));
    }
    return tokens;
  };
  while (true) {
    position = 1 + static_cast<int>(reply.size());
    std::vector<TokenId> tokens = sample(false);
    if (!reply.empty() && random() % 2 == 0) std::ranges::copy(sample(true), std::back_inserter(tokens));
    for (const TokenId token : tokens) {
      if (!rules.admits(token)) break;
      reply.push_back(token);
      if (token == kStop) return reply;
      rules.note(token);
    }
  }
}

TEST(TokenRules, ACheckedReplyIsTheSameHoweverItFallsIntoRounds) {
  for (uint32_t seed = 0; seed < 500; ++seed) {
    std::mt19937 random(seed);
    Request request{.prompt = {1},
                    .min_tokens = static_cast<int>(random() % 20),
                    .stop_tokens = {kStop},
                    .seed = seed,
                    .grammar = std::make_shared<Leaping>()};
    if (seed % 2 == 0) request.allowed_tokens = {{kStop, 1, 2, 5, 7}};
    ASSERT_EQ(reply_in_rounds(request, random), reply_token_by_token(request, seed % 2 == 0 ? 0xa7 : 0xff)) << seed;
  }
}

}  // namespace
}  // namespace ampflash
