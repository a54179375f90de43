#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/round.h"

namespace ampflash {

// A hash index of a growing token history, which finds earlier occurrences of a text's last tokens in constant time. As
// in zlib, positions that follow the same n-gram are linked in a hash chain. Up to three n-gram lengths are indexed:
// if a short n-gram occurs too often to try every occurrence, the search goes on with a longer, rarer one.
class NgramIndex {
 public:
  static constexpr int kMostTries = 16;  // the most positions that a search tries for each length of n-gram

  struct Match {
    int length = 0;  // in tokens; 0 if nothing matched
    int end = 0;     // the position in the history just after the match
  };

  NgramIndex(int min_match, int max_match);

  [[nodiscard]] std::span<const TokenId> tokens() const { return tokens_; }
  // Adds tokens to the history. `coming` estimates how many more will follow, for sizing the hash tables. A negative id
  // (an image or a separator) cannot be drafted, so `find` ignores a match that is directly followed by one.
  void append(std::span<const TokenId> tokens, size_t coming = 0);
  // Finds the longest suffix of `text`, of at least `shortest` tokens, that occurs in the history. Ties go to the
  // latest occurrence. An old occurrence can be missed, because only kMostTries positions of each hash chain are tried.
  [[nodiscard]] Match find(std::span<const TokenId> text, int shortest) const;

 private:
  struct Ngram {
    int length;
    uint64_t oldest_weight;  // kBase^length: the hash's factor for the token that drops out of the n-gram
    uint64_t hash = 0;       // the rolling hash of the history's last `length` tokens
  };

  // A hash table for the history's positions from `first` on. When it is full, a new table takes the later positions,
  // because rehashing into a larger one would stall decoding.
  struct Table {
    int first;
    int bits;  // the table holds 2^bits positions, and has 2^bits hash chains for each n-gram length
    // The latest position in each hash chain, or 0. Indexed by [n-gram length's index in `ngrams_`][hash].
    std::vector<int> heads;
    // The previous position in the same hash chain, or 0. Indexed by [position - first][n-gram length's index].
    std::vector<int> links;

    [[nodiscard]] size_t head_of(size_t level, uint64_t hash) const;
  };

  void add_table(size_t coming);
  // Looks for a longer match than `best` in the hash chain of `text`'s last ngrams_[level].length tokens, and updates
  // `best`. Returns true if it gave up after kMostTries positions.
  bool search(size_t level, std::span<const TokenId> text, Match& best) const;

  int max_match_;
  std::vector<Ngram> ngrams_;
  std::vector<TokenId> tokens_;
  std::vector<Table> tables_;
};

}  // namespace ampflash
