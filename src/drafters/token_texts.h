#pragma once

#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/no_copy.h"
#include "kernels/round.h"

namespace ampflash {

// Replaces the bytes [begin, end) of a text.
struct TextEdit {
  size_t begin;
  size_t end;
  std::string_view replacement{};
};

// Edits tokenized text without the tokenizer. The result may be split into other tokens than the tokenizer would
// choose. That is harmless, since the result is used only for drafting.
class TokenTexts : NoCopy {
 public:
  // The byte that stands for a special token or an image in decoded text.
  static constexpr char kSpecial = '\0';

  // `texts` holds each token's bytes, indexed by token id. A special token's entry is empty.
  explicit TokenTexts(std::vector<std::string> texts);

  [[nodiscard]] std::string_view spell(TokenId token) const;
  [[nodiscard]] std::string spell(std::span<const TokenId> tokens) const;
  // Applies `edits` to the text of `tokens`, and returns the new tokens. The edits must be sorted and must not overlap.
  // Only the text around an edit is tokenized again; all other tokens are kept.
  [[nodiscard]] std::vector<TokenId> edit(std::span<const TokenId> tokens, std::span<const TextEdit> edits) const;

 private:
  // Tokenizes the text `loose` by greedy longest match. Appends the tokens to `out`, and clears `loose`.
  void move_encoded(std::string& loose, std::vector<TokenId>& out) const;

  std::vector<std::string> texts_;
  std::unordered_map<std::string_view, TokenId> ids_;
};

}  // namespace ampflash
