// The prefix cache: which earlier prompts a sequence can resume from, and which of them to evict first.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>

#include "cache/sequence_pages.h"
#include "core/numbers.h"

namespace ampflash {

// A prefix of fewer tokens than this is not cached, since computing it again is quicker than copying its pages.
inline constexpr int kShortestPrefix = 32;
// A conversation's next prompt most often diverges within this many tokens of the previous prompt's end. Enough
// sliding-window pages are kept to resume from that far back.
inline constexpr int kPromptTail = 64;

int common_length(std::span<const TokenId> one, std::span<const TokenId> other);
// Whether a prompt that has its first `shared` tokens in common with a cached prefix continues that prefix's
// conversation. If they part long before the prefix's end, the prompt belongs to another one.
bool is_same_conversation(int shared, int prefix_length);

struct Text {
  std::span<const TokenId> tokens;
  std::string_view salt;
  int64_t request = 0;
};

// Why a prefix of a prompt is put in the prefix cache.
enum class Reason : uint8_t {
  kExpected,  // the client asked for it, or the conversation's next prompt is likely to resume at its end
  kFork,      // another prompt is known to diverge from this one at the prefix's end
  kFallback,  // a precaution: a prompt that diverges anywhere later can resume here, not from the start
};

// Which prefixes of a prompt to put in the prefix cache, by their lengths in tokens.
using ResumePoints = std::map<int, Reason>;

struct Match {
  int length = 0;  // leading tokens that can be reused from the cache; never the prompt's last token
  // The most leading tokens that match any cached prefix. It exceeds `length` if the sliding-window pages or the
  // recurrent state needed to resume from there are gone.
  int known = 0;
  SequencePages pages;
};

// How far a cached prefix's conversation has moved on.
enum class Standing : uint8_t {
  kObsolete,  // a later prompt has resumed from a longer prefix
  kPrevious,  // the latest prompt resumed from this prefix, and a longer prefix of that prompt will be cached
  kCurrent,   // the next prompt is likely to resume from it
};

class PrefixIndex {
 public:
  struct Prefix {
    std::vector<TokenId> tokens;
    std::string salt;
    SequencePages pages;
    std::optional<int64_t> parked_request;
    double priority = 0;  // the lowest is evicted first
    int uses = 0;
    int gain = 0;  // the tokens of prefill that a hit would save
    Standing standing = Standing::kCurrent;
    struct {
      bool is_done = false;       // the prefix is in the disk cache, or is too short or too large for it
      int64_t waiting_bytes = 0;  // the size of a write that the disk cache's rate limit is delaying, or 0
      bool is_urgent = false;     // that write would add at least DiskCacheSpec::urgent_tokens tokens to the disk
    } disk;

    [[nodiscard]] int length() const { return static_cast<int>(tokens.size()); }
    // Whether several conversations share the prefix, as they do a system prompt.
    [[nodiscard]] bool is_fork() const;
  };

  explicit PrefixIndex(const CacheLayout& layout) : layout_(layout) {}

  [[nodiscard]] auto all() { return std::ranges::subrange(prefixes_); }

  [[nodiscard]] Match find(const Text& text) const;
  // Updates eviction priorities after the prompt `text` has reused `length` cached tokens. `points` are the lengths at
  // which `text` is to be cached. A cached prefix gains priority if `text` could resume from it at one of those
  // lengths, or if it has now been reused more than once. Other prefixes from earlier turns of the same conversation
  // lose priority.
  void note_use(const Text& text, int length, const ResumePoints& points);

  // Adds a prefix to the cache. `gain` is how many tokens of prefill a later hit would save. `is_fork` means that two
  // prompts are known to share the prefix.
  void keep(const Text& text, SequencePages pages, int gain, bool is_fork);
  // Keeps a preempted request's pages. Only that request can reuse them, and they are evicted last.
  void park(const Text& text, SequencePages pages);
  void unpark(int64_t request);

  // Frees some KV cache memory by shortening or evicting the lowest-priority prefix. Returns false if nothing can be
  // freed, because running sequences use all cached pages. `only_on_card` spares the prefixes that would free nothing
  // but host memory.
  bool evict_some(bool only_on_card = false);
  // Evicts the oldest prefix whose recurrent state is on the card and is not worth moving to the host, because reusing
  // the prefix would save too few tokens. Returns false if there is no such prefix.
  bool evict_cheap_state();
  // Evicts every prefix except those of preempted requests.
  void clear();

 private:
  static int shared_length(const Prefix& prefix, const Text& text);
  [[nodiscard]] double priority_for(int gain) const;
  void renew(Prefix& prefix) const;
  void evict(std::list<Prefix>::iterator prefix);
  [[nodiscard]] bool shorten(Prefix& prefix) const;

  const CacheLayout& layout_;
  std::list<Prefix> prefixes_;  // oldest first
  // The base value of new priorities. It rises with each eviction, so recently used prefixes outrank old ones.
  double floor_ = 0;
};

}  // namespace ampflash
