#include "grammar/reasoning_grammar.h"

#include <algorithm>

#include "kernels/sampling.h"

namespace ampflash {
namespace {

void set_if_known(std::span<uint32_t> mask, TokenId token, bool allowed) {
  // The token may lie outside the mask, since a tokenizer may have more tokens than its model.
  if (token >= 0 && token / 32 < std::ssize(mask)) set_allowed(mask.data(), token, allowed);
}

}  // namespace

ReasoningGrammar::ReasoningGrammar(ReasoningRule rule, std::unique_ptr<Grammar> answer)
    : rule_(std::move(rule)),
      answer_(std::move(answer)),
      states_{{.phase = rule_.already_open ? Phase::kReasoning : Phase::kBefore}} {}

void ReasoningGrammar::write_mask(std::span<uint32_t> mask) {
  const Phase phase = states_.back().phase;
  if (phase == Phase::kReasoning) {
    write_reasoning_mask(mask);
    return;
  }
  if (answer_) {
    answer_->write_mask(mask);
  } else {
    std::ranges::fill(mask, ~0U);
  }
  set_if_known(mask, rule_.opener, phase == Phase::kBefore);
  if (phase == Phase::kJustClosed && rule_.gap) set_if_known(mask, *rule_.gap, true);
}

void ReasoningGrammar::write_reasoning_mask(std::span<uint32_t> mask) const {
  std::ranges::fill(mask, is_spent() ? 0U : ~0U);
  if (answer_) {
    for (const TokenId token : rule_.exits) set_if_known(mask, token, false);
  }
  set_if_known(mask, rule_.closer, true);
}

bool ReasoningGrammar::allows(TokenId token) {
  const Phase phase = states_.back().phase;
  if (phase == Phase::kReasoning) return token == rule_.closer || !(is_spent() || (answer_ && is_exit(token)));
  if (phase == Phase::kJustClosed && token == rule_.gap) return true;
  if (token == rule_.opener) return phase == Phase::kBefore;
  return !answer_ || answer_->allows(token);
}

bool ReasoningGrammar::is_exit(TokenId token) const { return std::ranges::count(rule_.exits, token) > 0; }

ReasoningGrammar::State ReasoningGrammar::after(TokenId token) const {
  const auto [phase, reasoned] = states_.back();
  if (phase == Phase::kReasoning) {
    if (token == rule_.closer) return {Phase::kJustClosed};
    if (is_exit(token)) return {Phase::kAnswering};
    return {Phase::kReasoning, reasoned + 1};
  }
  if (phase == Phase::kBefore && token == rule_.opener) return {Phase::kReasoning};
  if (phase == Phase::kBefore && !answer_) return {Phase::kBefore};
  if (phase == Phase::kJustClosed && token == rule_.gap) return {Phase::kAfterGap};
  return {Phase::kAnswering};
}

void ReasoningGrammar::advance(TokenId token) {
  states_.push_back(after(token));
  if (answer_ && states_.back().phase == Phase::kAnswering) answer_->advance(token);
}

void ReasoningGrammar::retreat() {
  if (answer_ && states_.back().phase == Phase::kAnswering) answer_->retreat();
  states_.pop_back();
}

}  // namespace ampflash
