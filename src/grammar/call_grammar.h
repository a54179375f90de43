#pragma once

#include <memory>
#include <vector>

#include "grammar/llguidance.h"

namespace ampflash {

// The tokens that open and close a tool call. `body` is the grammar from after `opener` up to and including `closer`.
struct CallRule {
  TokenId opener = 0;
  TokenId closer = 0;
  std::unique_ptr<const llguidance::Matcher> body;
};

// Constrains each tool call by a grammar, from the token after its opener up to its closer.
class CallGrammar final : public Grammar {
 public:
  // `text` is the grammar for the tokens outside tool calls; a call's opener counts as outside. If `text` is null,
  // those tokens are unconstrained.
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

  [[nodiscard]] Grammar* current() const { return call_ ? call_.get() : text_.get(); }
  void reopen_call();

  CallRule rule_;
  std::unique_ptr<Grammar> text_;
  std::unique_ptr<Grammar> call_;  // the grammar state of the current tool call; null outside a call
  std::vector<Taken> taken_;
};

}  // namespace ampflash
