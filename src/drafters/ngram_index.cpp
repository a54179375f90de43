#include "drafters/ngram_index.h"

#include <algorithm>
#include <bit>
#include <ranges>

namespace ampflash {
namespace {

constexpr uint64_t kBase = 0x9E3779B97F4A7C15;
constexpr int kSmallestTableBits = 10;
constexpr int kLargestTableBits = 18;  // zeroing a larger new table would stall a step for over a millisecond

uint64_t rolled(uint64_t hash, TokenId token) { return hash * kBase + static_cast<uint32_t>(token); }

uint64_t base_to_the(int64_t exponent) {
  uint64_t result = 1;
  for (uint64_t square = kBase; exponent > 0; exponent /= 2, square *= square) result *= exponent % 2 == 1 ? square : 1;
  return result;
}

}  // namespace

NgramIndex::NgramIndex(int min_match, int max_match) : max_match_(max_match) {
  for (const int64_t factor : {1, 2, 5}) {
    const int64_t length = factor * min_match;
    if (length <= max_match) ngrams_.push_back({static_cast<int>(length), base_to_the(length)});
  }
}

size_t NgramIndex::Table::head_of(size_t level, uint64_t hash) const {
  return (level << bits) + ((hash ^ hash >> 32) * kBase >> (64 - bits));
}

void NgramIndex::add_table(size_t coming) {
  const auto wanted = static_cast<int>(std::bit_width(std::max(coming, tokens_.size())));
  const int bits = std::clamp(wanted, kSmallestTableBits, kLargestTableBits);
  tables_.push_back({static_cast<int>(tokens_.size()), bits, std::vector<int>(ngrams_.size() << bits), {}});
  tables_.back().links.reserve(ngrams_.size() << bits);
}

void NgramIndex::append(std::span<const TokenId> tokens, size_t coming) {
  for (const TokenId token : tokens) {
    const auto position = static_cast<int>(tokens_.size());
    if (tables_.empty() || position - tables_.back().first == 1 << tables_.back().bits)
      add_table(tokens.size() + coming);
    Table& table = tables_.back();
    for (size_t level = 0; level < ngrams_.size(); ++level) {
      Ngram& ngram = ngrams_[level];
      int& head = table.heads[table.head_of(level, ngram.hash)];
      table.links.push_back(head);
      ngram.hash = rolled(ngram.hash, token);
      if (position < ngram.length) continue;
      if (token >= 0) head = position;
      ngram.hash -= ngram.oldest_weight * static_cast<uint32_t>(tokens_[position - ngram.length]);
    }
    tokens_.push_back(token);
  }
}

NgramIndex::Match NgramIndex::find(std::span<const TokenId> text, int shortest) const {
  text = text.last(std::min<size_t>(text.size(), max_match_));
  if (shortest > std::ssize(text)) return {};
  Match best{.length = std::max(shortest, ngrams_[0].length) - 1};
  size_t level = 0;
  while (level + 1 < ngrams_.size() && ngrams_[level + 1].length <= shortest) ++level;
  while (level < ngrams_.size() && ngrams_[level].length <= std::ssize(text) && search(level, text, best)) ++level;
  return best.end > 0 ? best : Match{};
}

bool NgramIndex::search(size_t level, std::span<const TokenId> text, Match& best) const {
  uint64_t hash = 0;
  for (const TokenId token : text.last(ngrams_[level].length)) hash = rolled(hash, token);
  int tries = 0;
  for (const Table& table : tables_ | std::views::reverse) {
    for (int end = table.heads[table.head_of(level, hash)]; end > 0;
         end = table.links[(end - table.first) * ngrams_.size() + level]) {
      if (++tries > kMostTries) return true;
      const auto before = std::span(tokens_).first(end) | std::views::reverse;
      const auto length =
          static_cast<int>(std::ranges::mismatch(before, text | std::views::reverse).in1 - before.begin());
      if (length > best.length) best = {length, end};
      if (length == std::ssize(text)) return false;
    }
  }
  return false;
}

}  // namespace ampflash
