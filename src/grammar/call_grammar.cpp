#include "grammar/call_grammar.h"

#include <algorithm>
#include <ranges>

namespace ampflash {

CallGrammar::CallGrammar(CallRule rule, std::unique_ptr<Grammar> text)
    : rule_(std::move(rule)), text_(std::move(text)) {}

void CallGrammar::write_mask(std::span<uint32_t> mask) {
  if (current() != nullptr) {
    current()->write_mask(mask);
  } else {
    std::ranges::fill(mask, ~0U);
  }
}

bool CallGrammar::allows(TokenId token) { return current() == nullptr || current()->allows(token); }

void CallGrammar::advance(TokenId token) {
  if (current() != nullptr) current()->advance(token);
  taken_.push_back({token, call_ != nullptr});
  if (call_ && token == rule_.closer) {
    call_.reset();
  } else if (!call_ && token == rule_.opener) {
    call_ = rule_.body->clone();
  }
}

void CallGrammar::retreat() {
  const bool was_in_call = taken_.back().in_call;
  taken_.pop_back();
  if (was_in_call) {
    call_ ? call_->retreat() : reopen_call();
    return;
  }
  call_.reset();
  if (text_) text_->retreat();
}

// Undoes a tool call's closing token. The call's grammar state was discarded at that token, so it is rebuilt by
// replaying the call's tokens.
void CallGrammar::reopen_call() {
  call_ = rule_.body->clone();
  const auto first = std::ranges::find(taken_ | std::views::reverse, false, &Taken::in_call).base();
  for (const Taken& taken : std::ranges::subrange(first, taken_.end())) call_->advance(taken.token);
}

}  // namespace ampflash
