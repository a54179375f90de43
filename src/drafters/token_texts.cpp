#include "drafters/token_texts.h"

#include <algorithm>
#include <utility>

namespace ampflash {
namespace {

constexpr size_t kLongestToken = 40;  // in bytes; longer tokens are too rare to look for when tokenizing

}  // namespace

TokenTexts::TokenTexts(std::vector<std::string> texts) : texts_(std::move(texts)) {
  // A SentencePiece vocabulary has 256 consecutive fallback tokens, one for each byte. They are indexed last, so that
  // an ordinary token with the same text wins, as it does in the tokenizer.
  const auto zero = std::ranges::find(texts_, std::string(1, '\0')) - texts_.begin();
  const bool has_byte_run = zero + 255 < std::ssize(texts_) && texts_[zero + 255] == "\xff";
  ids_.reserve(texts_.size());
  for (const bool bytes : {false, true}) {
    for (TokenId token = 0; token < std::ssize(texts_); ++token) {
      if (bytes == (has_byte_run && token >= zero && token <= zero + 255)) ids_.try_emplace(texts_[token], token);
    }
  }
}

std::string_view TokenTexts::spell(TokenId token) const {
  if (token < 0 || token >= std::ssize(texts_) || texts_[token].empty()) return {&kSpecial, 1};
  return texts_[token];
}

std::string TokenTexts::spell(std::span<const TokenId> tokens) const {
  std::string text;
  for (const TokenId token : tokens) text += spell(token);
  return text;
}

void TokenTexts::move_encoded(std::string& loose, std::vector<TokenId>& out) const {
  for (std::string_view text = loose; !text.empty();) {
    size_t length = std::min(text.size(), kLongestToken);
    auto found = ids_.find(text.substr(0, length));
    while (found == ids_.end() && length > 1) found = ids_.find(text.substr(0, --length));
    if (found != ids_.end()) out.push_back(found->second);
    text.remove_prefix(length);
  }
  loose.clear();
}

std::vector<TokenId> TokenTexts::edit(std::span<const TokenId> tokens, std::span<const TextEdit> edits) const {
  std::vector<TokenId> out;
  std::string loose;  // edited text that is waiting to be tokenized
  auto edit = edits.begin();
  size_t end = 0;
  bool was_cut = false;
  for (const TokenId token : tokens) {
    const std::string_view text = spell(token);
    const size_t begin = std::exchange(end, end + text.size());
    // Do not merge a token such as " }" with the edited text before it. Tokenizers also split there: Qwen's
    // encodes "    }" as "   " and " }".
    const bool starts_word = text[0] == ' ' && text.find_first_not_of(' ') != std::string_view::npos;
    if (starts_word && (edit == edits.end() || edit->begin > begin)) move_encoded(loose, out);
    // If an edit removed part of the previous token, the rest may merge with this token. For example, removing the "-"
    // from the tokens "-}" and ";" gives the one token "};".
    bool touched = std::exchange(was_cut, false) && !starts_word;
    const size_t loose_before = loose.size();
    for (size_t at = begin; at < end; ++at) {
      for (; edit != edits.end() && edit->end <= at; ++edit) {
        loose += edit->replacement;
        touched = true;
        was_cut = at > begin;
      }
      const bool is_deleted = edit != edits.end() && edit->begin <= at;
      if (!is_deleted) loose += text[at - begin];
    }
    touched |= edit != edits.end() && edit->begin <= end;
    const bool is_special = text.size() == 1 && loose.size() > loose_before && loose.back() == kSpecial;
    if (touched && !is_special) continue;
    loose.resize(loose.size() - text.size());
    move_encoded(loose, out);
    out.push_back(token);
  }
  for (; edit != edits.end(); ++edit) loose += edit->replacement;
  move_encoded(loose, out);
  return out;
}

}  // namespace ampflash
