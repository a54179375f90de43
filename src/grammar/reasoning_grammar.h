#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "scheduler/grammar.h"

namespace ampflash {

// The tokens that delimit a model's reasoning, and the most tokens that the reasoning may take. The fields are
// described in python/ampflash/specs/grammar.py.
struct ReasoningRule {
  TokenId opener = 0;
  TokenId closer = 0;
  std::optional<TokenId> gap;
  std::vector<TokenId> exits;
  bool already_open = false;
  std::optional<int> budget;
};

// Allows one block of reasoning, whose text is unconstrained but limited to a budget of tokens. The grammar `answer`
// then constrains the rest of the reply.
class ReasoningGrammar final : public Grammar {
 public:
  // If `answer` is null, only the budget is enforced.
  ReasoningGrammar(ReasoningRule rule, std::unique_ptr<Grammar> answer);

  void write_mask(std::span<uint32_t> mask) override;
  bool allows(TokenId token) override;
  void advance(TokenId token) override;
  void retreat() override;
  [[nodiscard]] bool rarely_refuses() const override { return answer_ == nullptr; }

 private:
  enum class Phase : uint8_t { kBefore, kReasoning, kJustClosed, kAfterGap, kAnswering };

  struct State {
    Phase phase = Phase::kBefore;
    int reasoned = 0;  // reasoning tokens so far
  };

  [[nodiscard]] bool is_spent() const { return rule_.budget && states_.back().reasoned >= *rule_.budget; }
  [[nodiscard]] bool is_exit(TokenId token) const;
  [[nodiscard]] State after(TokenId token) const;
  void write_reasoning_mask(std::span<uint32_t> mask) const;

  ReasoningRule rule_;
  std::unique_ptr<Grammar> answer_;
  std::vector<State> states_;  // the initial state, then the state after each token; retreat() pops the last
};

}  // namespace ampflash
