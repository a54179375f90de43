// The prefixes from which a sequence could go on, and which of them to give up first.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "cache/sequence_pages.h"
#include "core/numbers.h"

namespace ampflash {

// Fewer tokens are computed sooner than their pages are copied.
inline constexpr int kShortestPrefix = 32;
// A prompt's last tokens, its question and the opening of the reply, are the likeliest to differ in the next one.
inline constexpr int kPromptTail = 64;

int common_length(std::span<const TokenId> one, std::span<const TokenId> other);

struct Text {
  std::span<const TokenId> tokens;
  std::string_view salt;
  int64_t request = 0;
};

// Lengths of a prompt's prefixes that are to be kept. True where two prompts were seen to part.
using ResumePoints = std::map<int, bool>;

struct Match {
  int length = 0;  // of the longest prefix from which the text can go on; never all of it
  int known = 0;   // of the longest prefix that was seen before, though its windows may be gone
  SequencePages pages;
};

class PrefixIndex {
 public:
  explicit PrefixIndex(const CacheLayout& layout) : layout_(layout) {}

  [[nodiscard]] Match find(const Text& text) const;
  // The text goes on from `length`. That renews the prefixes that it uses or asks for, and retires its earlier turns.
  void note_use(const Text& text, int length, const ResumePoints& points);

  // `gain` counts the tokens that would be computed again without it.
  void keep(const Text& text, SequencePages pages, int gain, bool is_fork);
  // For the text's own request alone, and given up last.
  void park(const Text& text, SequencePages pages);
  void unpark(int64_t request);

  // Shortens or forgets the least valuable prefix that has a page with no users. False if there is none.
  bool give_up_some();
  // Apart from the parked ones.
  void clear();

 private:
  struct Prefix {
    std::vector<TokenId> tokens;
    std::string salt;
    SequencePages pages;
    std::optional<int64_t> parked_request;
    double rank = 0;  // the lowest goes first
    int uses = 0;

    [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }
  };

  static int shared_length(const Prefix& prefix, const Text& text);
  [[nodiscard]] double rank_for(int gain) const;
  void renew(Prefix& prefix) const;
  void give_up(std::list<Prefix>::iterator prefix);
  [[nodiscard]] bool shorten(Prefix& prefix) const;

  const CacheLayout& layout_;
  std::list<Prefix> prefixes_;  // oldest first
  double floor_ = 0;            // new ranks start from it
};

}  // namespace ampflash
