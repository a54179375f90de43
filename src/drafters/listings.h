// Helps prompt lookup (n-gram drafting) with files that are shown with line numbers or as a diff, here called listings.
// The prefix on each line ("12: ", "+" or "-") would otherwise break every match at the end of a line.
#pragma once

#include "drafters/token_texts.h"

namespace ampflash {

// A pseudo-token that separates parts of the text that prompt lookup searches. A draft stops before it.
inline constexpr TokenId kBreak = -1;

// Finds files in a prompt that are shown with line numbers or as a diff. After each, inserts a copy without the line
// prefixes, between two kBreak tokens, for prompt lookup to match. A diff gets two copies: its old and its new text.
class ListingCopier {
 public:
  // Returns `tokens` with the copies inserted. A long text may be passed in several calls, each of whole lines.
  std::vector<TokenId> with_copies(std::span<const TokenId> tokens, const TokenTexts& texts);

 private:
  bool in_hunk_ = false;
};

// Tracks whether the reply is inside a diff hunk, so that prompt lookup can draft the hunk's lines from the plain file.
class PatchWriter {
 public:
  void note(TokenId token, const TokenTexts& texts);

  // Returns the end of `reply` as plain file text, without the '+', '-' or ' ' that starts each diff line. The result
  // is the file's new version if the current line starts with '+', and otherwise its old version. Empty outside a hunk.
  [[nodiscard]] std::vector<TokenId> quoted(std::span<const TokenId> reply, const TokenTexts& texts) const;
  // Turns plain file text into diff lines, by starting each new line with the current line's '+', '-' or ' '.
  [[nodiscard]] std::vector<TokenId> marked(std::span<const TokenId> lines, const TokenTexts& texts) const;

 private:
  std::string line_;     // the first bytes of the reply's current line
  char mark_ = 0;        // the '+', '-' or ' ' that starts the latest diff line; 0 outside a hunk
  int hunk_tokens_ = 0;  // tokens in the reply since the current diff hunk's header
};

}  // namespace ampflash
