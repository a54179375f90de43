#include "drafters/ngram_lookup.h"

#include <algorithm>
#include <array>
#include <ranges>

namespace ampflash {
namespace {

// For eviction, a conversation counts as at least this many tokens, because even a short one has hash tables.
constexpr size_t kLeastCharge = 1024;
// A long prompt is indexed in slices. A slice is shortened by up to this many tokens so that it ends at a line break.
constexpr size_t kLongestLine = 512;

size_t slice_length(std::span<const TokenId> rest, const TokenTexts& texts) {
  if (rest.size() <= NgramLookup::kSliceTokens) return rest.size();
  for (size_t length = NgramLookup::kSliceTokens; length > NgramLookup::kSliceTokens - kLongestLine; --length) {
    if (texts.spell(rest[length - 1]).ends_with('\n')) return length;
  }
  return NgramLookup::kSliceTokens;
}

}  // namespace

NgramLookup::Reader NgramLookup::start(const Text& text) {
  const auto scope = scopes_.try_emplace(std::string(text.salt)).first;
  std::list<Conversation>& conversations = scope->second;
  Reader reader{scope, conversations.end()};
  for (auto each = conversations.begin(); each != conversations.end(); ++each) {
    if (each->ended_at == 0 || 2 * each->index.tokens().size() > settings_.kept_tokens) continue;
    const size_t common =
        std::ranges::mismatch(each->prompt, text.tokens.first(text.prompt_length)).in1 - each->prompt.begin();
    // Reuse a finished conversation's n-gram index only if the new prompt starts with at least the first half of that
    // conversation's prompt. Sharing just a system message should not be enough.
    if (common > reader.read && 2 * common >= each->prompt.size()) reader = {scope, each, common};
  }
  if (reader.read == 0) {
    reader.conversation = conversations.insert(conversations.begin(), {{settings_.min_match, settings_.max_match}});
    return reader;
  }
  conversations.splice(conversations.begin(), conversations, reader.conversation);
  reader.conversation->ended_at = 0;
  reader.conversation->prompt.resize(reader.read);
  reader.conversation->index.append(std::array{kBreak});
  return reader;
}

bool NgramLookup::read(const Text& text) {
  auto found = readers_.find(text.request);
  if (found == readers_.end()) found = readers_.emplace(text.request, start(text)).first;
  Reader& reader = found->second;
  Conversation& conversation = *reader.conversation;
  if (reader.read < text.prompt_length) {
    const std::span<const TokenId> rest = text.tokens.first(text.prompt_length).subspan(reader.read);
    const std::span<const TokenId> slice = rest.first(slice_length(rest, texts_));
    conversation.index.append(reader.listings.with_copies(slice, texts_), rest.size() - slice.size());
    conversation.prompt.insert(conversation.prompt.end(), slice.begin(), slice.end());
    reader.read += slice.size();
    if (reader.read < text.prompt_length) return false;
  }
  const std::span<const TokenId> reply = text.tokens.subspan(reader.read);
  conversation.index.append(reply);
  for (const TokenId token : reply) reader.patch.note(token, texts_);
  reader.read += reply.size();
  return true;
}

NgramDraft NgramLookup::draft(const Text& text) {
  const bool is_read = read(text);
  const Reader& reader = readers_.at(text.request);
  const NgramDraft plain = search(reader, text.tokens, 0, is_read);
  if (plain.matched == settings_.max_match) return plain;
  NgramDraft quote = search(reader, reader.patch.quoted(text.tokens, texts_), plain.matched, false);
  if (quote.count == 0) return plain;
  const std::vector<TokenId> marked = reader.patch.marked(std::span(quote.tokens).first(quote.count), texts_);
  quote.count = static_cast<int>(std::min(marked.size(), quote.tokens.size()));
  std::copy_n(marked.begin(), quote.count, quote.tokens.begin());
  return quote;
}

// Finds the longest earlier occurrence of the end of `text`, and drafts the tokens that followed it. With `wraps`, a
// draft that runs into the end of the request's own text repeats: "a b c a b" drafts "c a b c a b ...".
NgramDraft NgramLookup::search(const Reader& reader, std::span<const TokenId> text, int shortest, bool wraps) const {
  const NgramIndex* source = &reader.conversation->index;
  NgramIndex::Match match = source->find(text, shortest);
  // In other conversations, require twice the minimum match length, since short matches there are mostly coincidence.
  const auto least = static_cast<int>(std::min<int64_t>(int64_t{2} * settings_.min_match, settings_.max_match));
  const size_t searched = settings_.kept_tokens > 0 ? kConversationsOfASalt : 0;
  for (const Conversation& other : reader.scope->second | std::views::take(searched)) {
    if (&other == &*reader.conversation) continue;
    const NgramIndex::Match longer = other.index.find(text, std::max({least, shortest, match.length + 1}));
    if (longer.length == 0) continue;
    match = longer;
    source = &other.index;
    wraps = false;
  }
  if (match.length == 0) return {};
  const std::span<const TokenId> rest = source->tokens().subspan(match.end);
  NgramDraft ngram{.matched = match.length};
  for (TokenId& token : ngram.tokens) {
    const TokenId next = rest[ngram.count % rest.size()];
    // A negative id cannot be drafted: it is an image's token, or kBreak, which separates parts of the indexed text.
    if (next < 0 || (ngram.count == std::ssize(rest) && !wraps)) break;
    token = next;
    ++ngram.count;
  }
  return ngram;
}

void NgramLookup::end(int64_t request) {
  const auto node = readers_.extract(request);
  if (node.empty()) return;
  std::list<Conversation>& conversations = node.mapped().scope->second;
  node.mapped().conversation->ended_at = ++ended_;
  conversations.splice(conversations.begin(), conversations, node.mapped().conversation);
  size_t ended = 0;
  conversations.remove_if(
      [&](const Conversation& each) { return each.ended_at > 0 && ++ended > kConversationsOfASalt; });
  evict(settings_.kept_tokens);
}

void NgramLookup::clear() { evict(0); }

// Evicts ended conversations, oldest first, until those that remain fit in `kept_tokens`.
void NgramLookup::evict(size_t kept_tokens) {
  std::vector<std::pair<int64_t, size_t>> charges;
  for (const Conversation& each : scopes_ | std::views::values | std::views::join) {
    if (each.ended_at > 0) charges.emplace_back(each.ended_at, std::max(each.index.tokens().size(), kLeastCharge));
  }
  std::ranges::sort(charges, std::greater{});
  size_t total = 0;
  const auto too_old =
      std::ranges::find_if(charges, [&](auto charge) { return (total += charge.second) > kept_tokens; });
  if (too_old == charges.end()) return;
  for (auto& [salt, conversations] : scopes_)
    conversations.remove_if(
        [&](const Conversation& each) { return each.ended_at > 0 && each.ended_at <= too_old->first; });
  std::erase_if(scopes_, [](const auto& scope) { return scope.second.empty(); });
}

size_t NgramLookup::indexed_tokens() const {
  size_t total = 0;
  for (const Conversation& each : scopes_ | std::views::values | std::views::join) total += each.index.tokens().size();
  return total;
}

}  // namespace ampflash
