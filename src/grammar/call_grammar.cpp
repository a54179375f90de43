#include "grammar/call_grammar.h"

#include <algorithm>
#include <functional>
#include <ranges>

namespace ampflash {

CallGrammar::CallGrammar(CallRule rule, std::unique_ptr<Grammar> text)
    : rule_(std::move(rule)), text_(std::move(text)) {}

// Whether `text_`, the grammar for text outside tool calls, constrains the next token. If the model only mentions a
// call's opening token in prose, `call_` is set all the same, and rules such as a thinking budget must still hold.
// `may_end()` detects that case: it is true after any prose, and false inside arguments that `call_` constrains.
bool CallGrammar::text_applies() { return text_ && (!call_ || call_->may_end()); }

bool CallGrammar::is_closer(TokenId token) const { return std::ranges::count(rule_.closers, token) > 0; }

void CallGrammar::write_mask(std::span<uint32_t> mask) {
  if (call_) {
    call_->write_mask(mask);
  } else {
    std::ranges::fill(mask, ~0U);
  }
  if (!text_applies()) return;
  std::vector<uint32_t> as_text(mask.size());
  text_->write_mask(as_text);
  std::ranges::transform(mask, as_text, mask.begin(), std::bit_and{});
}

bool CallGrammar::allows(TokenId token) {
  return (!call_ || call_->allows(token)) && (!text_applies() || text_->allows(token));
}

void CallGrammar::advance(TokenId token) {
  if (text_) text_->advance(token);
  taken_.push_back({token, call_ != nullptr});
  if (is_closer(token)) call_.reset();
  if (call_) {
    call_->advance(token);
  } else if (token == rule_.opener) {
    call_ = rule_.body->clone();
  }
}

void CallGrammar::retreat() {
  const auto [token, was_in_call] = taken_.back();
  taken_.pop_back();
  if (text_) text_->retreat();
  if (!was_in_call) {
    call_.reset();
  } else if (is_closer(token)) {
    reopen_call();
  } else {
    call_->retreat();
  }
}

// Undoes a tool call's closing token. The call's grammar state was discarded at that token, so it is rebuilt by
// replaying the call's tokens.
void CallGrammar::reopen_call() {
  call_ = rule_.body->clone();
  const auto first = std::ranges::find(taken_ | std::views::reverse, rule_.opener, &Taken::token).base();
  for (const Taken& taken : std::ranges::subrange(first, taken_.end())) call_->advance(taken.token);
}

}  // namespace ampflash
