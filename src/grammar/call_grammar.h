#pragma once

#include <memory>
#include <vector>

#include "grammar/llguidance.h"

namespace ampflash {

// The tokens that open and close a tool call. `body` is the grammar from after `opener` up to and including a closer.
struct CallRule {
  TokenId opener = 0;
  std::vector<TokenId> closers;  // if `opener` is among them, it both closes a call and opens the next
  std::unique_ptr<const llguidance::Matcher> body;
};

// Constrains each tool call by a grammar, from the token after its opener up to a closer.
class CallGrammar final : public Grammar {
 public:
  // `text` is the grammar for the reply outside the calls, such as a thinking budget, and may be null. Every token
  // advances it, even in a call. But in a call, `text` restricts the next token only where `rule.body` may end.
  CallGrammar(CallRule rule, std::unique_ptr<Grammar> text);

  void write_mask(std::span<uint32_t> mask) override;
  bool allows(TokenId token) override;
  void advance(TokenId token) override;
  void retreat() override;
  [[nodiscard]] bool rarely_refuses() const override { return true; }

 private:
  struct Taken {
    TokenId token;
    bool in_call;
  };

  [[nodiscard]] bool text_applies();
  [[nodiscard]] bool is_closer(TokenId token) const;
  void reopen_call();

  CallRule rule_;
  std::unique_ptr<Grammar> text_;
  std::unique_ptr<llguidance::Matcher> call_;  // the grammar state of the current tool call; null outside a call
  std::vector<Taken> taken_;
};

}  // namespace ampflash
