#include "cache/prefix_index.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace ampflash {
namespace {

// The most prefixes in the cache. A limit is needed because each new prompt is compared with all of them.
constexpr size_t kMostPrefixes = 512;
// A prefix that was reused this many times is assumed to be shared by several conversations, like a system prompt. It
// keeps its eviction priority when one of those conversations grows past it.
constexpr int kForkUses = 2;
// A cached recurrent state is worth moving to the host only if reusing it would save this many tokens of prefill. The
// move takes about as long as prefilling 30 tokens, and most cached states are never reused.
constexpr int kLeastGainToSpill = 128;

bool has_unused_page(const SequencePages& pages, bool only_on_card) {
  const auto is_unused = [&](const PageRef& page) {
    return page->users == 0 && !(only_on_card && page->place.on_host);
  };
  const auto has_unused = [&](const auto& part) { return std::ranges::any_of(part.pages, is_unused); };
  return has_unused(pages.state) || std::ranges::any_of(pages.groups, has_unused);
}

}  // namespace

int common_length(std::span<const TokenId> one, std::span<const TokenId> other) {
  // Skip equal stretches with std::equal first. It compiles to memcmp, which is ten times as fast as std::mismatch.
  constexpr size_t kStretch = 256;
  const size_t most = std::min(one.size(), other.size());
  size_t length = 0;
  while (length + kStretch <= most && std::equal(&one[length], &one[length] + kStretch, &other[length]))
    length += kStretch;
  while (length < most && one[length] == other[length]) ++length;
  return static_cast<int>(length);
}

bool is_same_conversation(int shared, int prefix_length) {
  return shared >= std::max(kShortestPrefix, prefix_length - 2 * kPromptTail);
}

bool PrefixIndex::Prefix::is_fork() const { return uses >= kForkUses; }

Match PrefixIndex::find(const Text& text) const {
  Match match;
  const Prefix* best = nullptr;
  for (const Prefix& prefix : prefixes_) {
    const int length = std::min(shared_length(prefix, text), static_cast<int>(text.tokens.size()) - 1);
    match.known = std::max(match.known, length);
    // A "parked" prefix holds a preempted request's KV cache, and matches only that request. Prefer it to another
    // prefix of the same length, whose keys and values may be rounded differently.
    const bool better = prefix.parked_request ? length > 0 && length >= match.length
                                              : length >= kShortestPrefix && length > match.length;
    if (!better || !prefix.pages.reach_back_to(layout_, length)) continue;
    best = &prefix;
    match.length = length;
  }
  if (best != nullptr) match.pages = best->pages.part(layout_, match.length, match.length);
  return match;
}

void PrefixIndex::note_use(const Text& text, int length, const ResumePoints& points) {
  for (Prefix& prefix : prefixes_) {
    const int shared = shared_length(prefix, text);
    if (prefix.parked_request || !is_same_conversation(shared, prefix.length())) continue;
    const auto serves = [&](int point) { return point <= shared && prefix.pages.reach_back_to(layout_, point); };
    const bool is_used = serves(length);
    prefix.uses += is_used ? 1 : 0;
    if ((is_used && prefix.is_fork()) || std::ranges::any_of(points, serves, &ResumePoints::value_type::first)) {
      renew(prefix);
    } else if (is_used) {
      // The conversation has grown past this prefix, so lower the prefix's priority. The prefix is needed again only if
      // the client edits a later message, or branches off from here.
      prefix.priority = std::midpoint(floor_, priority_for(prefix.length()));
      prefix.standing = Standing::kPrevious;
    } else if (shared < length && !prefix.is_fork()) {
      prefix.standing = Standing::kObsolete;
      prefix.priority = std::min(prefix.priority, floor_);
    }
  }
}

void PrefixIndex::keep(const Text& text, SequencePages pages, int gain, bool is_fork) {
  Prefix kept{.tokens = {text.tokens.begin(), text.tokens.end()},
              .salt = std::string(text.salt),
              .pages = std::move(pages),
              .priority = priority_for(gain),
              .uses = is_fork ? kForkUses : 0,
              .gain = gain};
  if (kept.length() < kShortestPrefix || !kept.pages.reach_back_to(layout_, kept.length())) return;
  for (auto old = prefixes_.begin(); old != prefixes_.end();) {
    const int shared = old->parked_request ? 0 : shared_length(*old, text);
    if (shared == kept.length() && old->pages.reach_as_far_back_as(kept.pages)) {
      old->priority = std::max(old->priority, kept.priority);
      old->uses = std::max(old->uses, kept.uses);
      old->gain = std::max(old->gain, kept.gain);
      old->standing = Standing::kCurrent;
      return;
    }
    if (shared == old->length() && kept.pages.reach_as_far_back_as(old->pages)) {
      renew(kept);
      kept.uses = std::max(old->uses, kept.uses);
      old = prefixes_.erase(old);
    } else {
      ++old;
    }
  }
  prefixes_.push_back(std::move(kept));
  if (prefixes_.size() <= kMostPrefixes) return;
  const auto least = std::ranges::min_element(prefixes_, {}, &Prefix::priority);
  if (!least->parked_request) evict(least);
}

void PrefixIndex::park(const Text& text, SequencePages pages) {
  // Infinite priority makes these pages the last to be evicted. Among parked prefixes the oldest is evicted first, so
  // the request that was preempted last, and will resume first, keeps its pages longest.
  prefixes_.push_back({.tokens = {text.tokens.begin(), text.tokens.end()},
                       .salt = std::string(text.salt),
                       .pages = std::move(pages),
                       .parked_request = text.request,
                       .priority = std::numeric_limits<double>::infinity()});
}

void PrefixIndex::unpark(int64_t request) {
  prefixes_.remove_if([&](const Prefix& prefix) { return prefix.parked_request == request; });
}

bool PrefixIndex::evict_some(bool only_on_card) {
  auto least = prefixes_.end();
  for (auto prefix = prefixes_.begin(); prefix != prefixes_.end(); ++prefix) {
    if ((least == prefixes_.end() || prefix->priority < least->priority) &&
        has_unused_page(prefix->pages, only_on_card))
      least = prefix;
  }
  if (least == prefixes_.end()) return false;
  if (!shorten(*least)) evict(least);
  return true;
}

bool PrefixIndex::evict_cheap_state() {
  if (!layout_.has_state()) return false;
  const auto cheap = std::ranges::find_if(prefixes_, [](const Prefix& prefix) {
    return !prefix.parked_request && prefix.gain < kLeastGainToSpill && !prefix.is_fork() &&
           !prefix.pages.state.pages.back()->place.on_host;
  });
  if (cheap == prefixes_.end()) return false;
  prefixes_.erase(cheap);
  return true;
}

void PrefixIndex::clear() {
  prefixes_.remove_if([](const Prefix& prefix) { return !prefix.parked_request; });
}

int PrefixIndex::shared_length(const Prefix& prefix, const Text& text) {
  const bool may_share = prefix.salt == text.salt && prefix.parked_request.value_or(text.request) == text.request;
  return may_share ? common_length(prefix.tokens, text.tokens) : 0;
}

// A prefix's eviction priority, as in the GreedyDual-Size policy: the prefill tokens that it saves (`gain`) divided by
// the KV cache blocks that so many tokens occupy, plus `floor_`, which rises with each eviction. Long prefixes score
// higher, because sliding-window layers need no more blocks once the window is full.
double PrefixIndex::priority_for(int gain) const {
  return floor_ + gain / static_cast<double>(std::max<int64_t>(1, layout_.peak_blocks(gain, 1)));
}

void PrefixIndex::renew(Prefix& prefix) const {
  prefix.priority = std::max(prefix.priority, priority_for(prefix.length()));
  prefix.gain = prefix.length();
  prefix.standing = Standing::kCurrent;
}

// A new prefix's priority is `floor_` plus its own score, so raising `floor_` ages the older prefixes. An eviction
// raises it only halfway to the evicted prefix's priority. Otherwise, evicting one valuable prefix would let even
// worthless new prefixes outrank old ones that are about as valuable.
void PrefixIndex::evict(std::list<Prefix>::iterator prefix) {
  if (!prefix->parked_request) floor_ = std::max(floor_, std::midpoint(floor_, prefix->priority));
  prefixes_.erase(prefix);
}

// Cuts the prefix's last page off. Returns false instead if the rest would be too short, or if a sequence could not
// resume from the new end.
bool PrefixIndex::shorten(Prefix& prefix) const {
  int length = 0;
  for (const CacheGroup& group : layout_.groups())
    length = std::max(length, (prefix.length() - 1) / group.page_tokens * group.page_tokens);
  if (length < kShortestPrefix || !prefix.pages.reach_back_to(layout_, length)) return false;
  prefix.tokens.resize(length);
  for (size_t index = 0; index < prefix.pages.groups.size(); ++index) {
    SequencePages::Run& run = prefix.pages.groups[index];
    run.pages.resize(ceil_div(length, layout_.groups()[index].page_tokens) - run.first_page);
  }
  return true;
}

}  // namespace ampflash
