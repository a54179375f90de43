#pragma once

#include <list>
#include <map>
#include <string>

#include "drafters/listings.h"
#include "drafters/ngram_index.h"

namespace ampflash {

// Prompt lookup: finds an earlier occurrence of a request's last few tokens, and drafts the tokens that followed it. It
// searches the request's own text, and recent conversations with the same `cache_salt`.
class NgramLookup : NoCopy {
 public:
  static constexpr size_t kSliceTokens = 4096;  // the most prompt tokens that one call of `read` indexes
  static constexpr size_t kConversationsOfASalt = 16;

  struct Settings {
    int min_match = 0;
    int max_match = 0;
    // How many tokens of finished requests stay searchable, in total. With 0, a request searches only its own text.
    size_t kept_tokens = 0;
  };

  // A request's prompt and its reply so far. Between calls, tokens may only be appended.
  struct Text {
    int64_t request;
    std::string_view salt;
    std::span<const TokenId> tokens;
    size_t prompt_length;
  };

  // A prompt may quote a file with line numbers or diff marks, which the reply leaves out when it copies the code.
  // Matching across those needs each token's bytes, `token_texts`. If it is empty, only exact matches are found.
  NgramLookup(const Settings& settings, std::vector<std::string> token_texts)
      : settings_(settings), texts_(std::move(token_texts)) {}

  // Indexes up to kSliceTokens more tokens of the prompt. Once the whole prompt is indexed, it also indexes the reply's
  // new tokens, and returns true.
  bool read(const Text& text);
  // Indexes more of `text` with `read`, and then looks up a draft to continue it.
  NgramDraft draft(const Text& text);
  // Marks a finished or cancelled request as ended, so that its index can be reused or evicted. Ignores unknown ids.
  void end(int64_t request);
  // Forgets the requests that have ended.
  void clear();

  [[nodiscard]] size_t indexed_tokens() const;

 private:
  // The n-gram index of one conversation. The request for its next turn reuses the index, and adds only the new tokens.
  struct Conversation {
    NgramIndex index;
    std::vector<TokenId> prompt{};  // the part of the latest request's prompt that is indexed
    int64_t ended_at = 0;           // orders conversations by when their last request ended; 0 while one is running
  };
  // The conversations of each cache salt, the most recently used first.
  using Scopes = std::map<std::string, std::list<Conversation>, std::less<>>;

  struct Reader {
    Scopes::iterator scope;
    std::list<Conversation>::iterator conversation;
    size_t read = 0;  // how many of the request's tokens are indexed
    ListingCopier listings{};
    PatchWriter patch{};
  };

  Reader start(const Text& text);
  [[nodiscard]] NgramDraft search(const Reader& reader, std::span<const TokenId> text, int shortest, bool wraps) const;
  void evict(size_t kept_tokens);

  Settings settings_;
  TokenTexts texts_;
  Scopes scopes_;
  std::map<int64_t, Reader> readers_;
  int64_t ended_ = 0;
};

// The engine's value for Settings::kept_tokens. Indexing this many tokens takes up to about 120 MB of host memory.
inline constexpr size_t kKeptLookupTokens = 1 << 21;

}  // namespace ampflash
