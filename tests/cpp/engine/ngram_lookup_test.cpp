#include "drafters/ngram_lookup.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <ranges>

#include "tokens.h"

namespace ampflash {
namespace {

Tokens counting(TokenId first, size_t count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

Tokens tokens_of(const NgramDraft& ngram, int most = kMaxDepth) {
  return {ngram.tokens.begin(), ngram.tokens.begin() + std::min(ngram.count, most)};
}

// Runs a request whose prompt is `tokens` and ends it.
Tokens run(NgramLookup& lookup, const Tokens& tokens, std::string_view salt = "", int most = 3) {
  const NgramLookup::Text text{0, salt, tokens, tokens.size()};
  while (!lookup.read(text)) continue;
  const NgramDraft ngram = lookup.draft(text);
  lookup.end(0);
  return tokens_of(ngram, most);
}

// A brute-force reference: for each position of `history`, how many tokens before it match the end of `text`.
std::vector<int> naive_matches(const Tokens& history, const Tokens& text, size_t max_match) {
  std::vector<int> lengths(history.size());
  for (size_t end = 0; end < history.size(); ++end) {
    size_t length = 0;
    while (length < std::min({end, text.size(), max_match}) &&
           history[end - 1 - length] == text[text.size() - 1 - length])
      ++length;
    lengths[end] = history[end] < 0 ? 0 : static_cast<int>(length);
  }
  return lengths;
}

TEST(NgramIndex, AgreesWithANaiveSearch) {
  std::mt19937 random(3);
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  int rare = 0;
  int common = 0;
  int missed = 0;
  for (int trial = 0; trial < 60; ++trial) {
    const int min_match = between(1, 4);
    const int max_match = between(min_match, 32);
    const int alphabet = 2 << between(0, 7);
    NgramIndex index(min_match, max_match);
    Tokens history;
    // Half of the pieces repeat earlier text, to give long matches. The history gets long enough for several hash
    // tables.
    const auto piece = [&] {
      Tokens tokens(between(1, 60));
      const int from = between(0, 2 * static_cast<int>(history.size()));
      for (size_t at = 0; at < tokens.size(); ++at)
        tokens[at] = from + at < history.size() ? history[from + at] : between(-1, alphabet);
      return tokens;
    };
    while (history.size() < 4000) {
      const Tokens more = piece();
      index.append(more);
      history = std::move(history) + more;
      const Tokens text = between(0, 1) == 0 ? history : piece();
      const int shortest = between(min_match, 3 * min_match);
      const NgramIndex::Match match = index.find(text, shortest);
      const std::vector<int> lengths = naive_matches(history, text, max_match);
      const auto best = std::ranges::max_element(lengths | std::views::reverse);
      ASSERT_EQ(match.length, lengths[match.end]) << "trial " << trial;
      if (*best < shortest) {
        ASSERT_EQ(match.length, 0) << "trial " << trial;
        continue;
      }
      const int indexed = min_match * (*best >= 5 * min_match ? 5 : *best >= 2 * min_match ? 2 : 1);
      const auto occurrences = std::ranges::count_if(lengths, [&](int length) { return length >= indexed; });
      const bool is_rare = occurrences <= NgramIndex::kMostTries / 2;
      ++(is_rare ? rare : common);
      if (is_rare ? match.end != lengths.rend() - best - 1 : match.length < indexed && indexed >= shortest) ++missed;
    }
  }
  EXPECT_GT(std::min(rare, common), 500);
  EXPECT_LE(missed, (rare + common) / 500) << "only a common n-gram with the same hash may use up the tries";
}

TEST(NgramLookup, ContinuesTheLongestMatch) {
  NgramLookup any({1, 4}, {});
  EXPECT_EQ(run(any, {1, 2, 3, 4, 5, 9, 3, 7, 2, 3}), (Tokens{4, 5, 9}));
  EXPECT_EQ(run(any, {5, 6, 5, 6}, "", 5), (Tokens{5, 6, 5, 6, 5}));
  EXPECT_EQ(run(any, {1, 2, -7, 4, 1}), Tokens{2}) << "an image is never drafted";
  NgramLookup three({3, 4}, {});
  EXPECT_EQ(run(three, {1, 2, 3, 4, 5, 9, 3, 7, 2, 3}), Tokens{});
}

TEST(NgramLookup, FindsEarlierRequestsOfTheSameSaltUntilCleared) {
  NgramLookup lookup({3, 32, kKeptLookupTokens}, {});
  run(lookup, counting(100, 50), "a");
  EXPECT_EQ(run(lookup, counting(110, 8), "a"), counting(118, 3));
  EXPECT_EQ(run(lookup, counting(110, 8), "b"), Tokens{});
  EXPECT_EQ(run(lookup, counting(140, 9), "a"), Tokens{149}) << "another request's end does not wrap around";
  lookup.clear();
  EXPECT_EQ(lookup.indexed_tokens(), 0);
  EXPECT_EQ(run(lookup, counting(110, 8), "a"), Tokens{});
}

// Interleaves requests with two cache salts. The first salt's drafts must be the same as if it ran alone.
void expect_drafts_as_if_alone(size_t kept_tokens, std::string_view other_salt) {
  std::mt19937 random(5);
  NgramLookup shared({2, 16, kept_tokens}, {});
  NgramLookup alone({2, 16, kept_tokens}, {});
  std::array<Tokens, 2> texts;
  std::array<size_t, 2> prompt_lengths{};
  int drafts = 0;
  for (int step = 0; step < 6000; ++step) {
    const auto who = static_cast<int>(random() % 2);
    if (random() % 40 == 0) {
      shared.end(who);
      if (who == 0) alone.end(who);
      texts[who] = texts[random() % 2];
      texts[who].resize(random() % (texts[who].size() + 1));
      prompt_lengths[who] = texts[who].size();
    }
    texts[who].push_back(static_cast<TokenId>(random() % 4));
    const NgramLookup::Text text{who, who == 0 ? "mine" : other_salt, texts[who], prompt_lengths[who]};
    const NgramDraft ngram = shared.draft(text);
    if (who != 0) continue;
    const NgramDraft wanted = alone.draft(text);
    ASSERT_EQ(std::pair(ngram.matched, tokens_of(ngram)), std::pair(wanted.matched, tokens_of(wanted))) << step;
    drafts += ngram.count > 0 ? 1 : 0;
  }
  EXPECT_GT(drafts, 1000);
}

TEST(NgramLookup, AnotherSaltNeverChangesADraft) { expect_drafts_as_if_alone(kKeptLookupTokens, "min"); }

TEST(NgramLookup, WithNothingKeptNoOtherRequestChangesADraft) { expect_drafts_as_if_alone(0, "mine"); }

TEST(NgramLookup, ALongPromptIsIndexedInSlicesAndOnlyOnce) {
  NgramLookup lookup({3, 32, kKeptLookupTokens}, {});
  Tokens history = counting(0, 5 * NgramLookup::kSliceTokens);
  EXPECT_FALSE(lookup.read({0, "", history, history.size()}));
  EXPECT_EQ(lookup.indexed_tokens(), NgramLookup::kSliceTokens);
  run(lookup, history);
  run(lookup, counting(0, 100) + counting(900'000, 100));  // a side request with the same opening
  const size_t before = lookup.indexed_tokens();
  for (int turn = 1; turn <= 30; ++turn) {
    history = std::move(history) + counting(10 * turn, 9);
    EXPECT_EQ(run(lookup, history), counting(10 * turn + 9, 3));
    EXPECT_EQ(lookup.indexed_tokens(), before + size_t{10} * turn);
  }
}

TEST(NgramLookup, EvictsTheOldestToStayWithinItsLimits) {
  constexpr size_t kLimit = 10'000;
  NgramLookup lookup({3, 32, kLimit}, {});
  for (int number = 0; number < 20; ++number) {
    run(lookup, counting(0, 2000), std::to_string(number));
    EXPECT_LE(lookup.indexed_tokens(), kLimit);
  }
  EXPECT_EQ(run(lookup, counting(50, 8), "19"), counting(58, 3));
  EXPECT_EQ(run(lookup, counting(50, 8), "14"), Tokens{});

  NgramLookup roomy({3, 32, kKeptLookupTokens}, {});
  for (int number = 0; number < 40; ++number) run(roomy, counting(100 * number, 100));
  EXPECT_EQ(roomy.indexed_tokens(), 100 * NgramLookup::kConversationsOfASalt);
}

// A fuzz test of diff and line-number handling, with tokens that mix diff prefixes, digits and line breaks.
TEST(NgramLookup, DraftsOnlyRealTokensFromAnyText) {
  const std::vector<std::string> texts{"",  "\n",  "\n\n", " ",  "  ", "\n ", "@@\n", "+",   "-",    "\n-",      "1",
                                       "2", "\n3", ":",    ": ", "\t", "a",   "+a",   "a\n", "\xe2", {"\0\0", 2}};
  std::mt19937 random(7);
  NgramLookup lookup({1, 8, kKeptLookupTokens}, texts);
  int drafted = 0;
  for (int request = 0; request < 100; ++request) {
    Tokens tokens(400);
    std::ranges::generate(tokens, [&] { return static_cast<TokenId>(random() % (texts.size() + 1)) - 1; });
    for (size_t length = 300; length < tokens.size(); ++length) {
      for (const TokenId token : tokens_of(lookup.draft({request, "", std::span(tokens).first(length), 300}))) {
        ASSERT_TRUE(token >= 0 && token < std::ssize(texts)) << request;
        ++drafted;
      }
    }
    lookup.end(request);
  }
  EXPECT_GT(drafted, 10'000);
}

}  // namespace
}  // namespace ampflash
