#pragma once

#include <vector>

#include "cache/block_pool.h"
#include "engine/token_rules.h"

namespace ampflash {

// A request on its way through the engine.
class Sequence {
 public:
  Sequence(Request request, int vocab_size, int max_model_len);

  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] const std::vector<TokenId>& tokens() const { return tokens_; }
  [[nodiscard]] int length() const { return static_cast<int>(tokens_.size()); }

  [[nodiscard]] int max_length() const { return max_length_; }

  // Returns whether, and why, this token is the last.
  Finish append(TokenId token);

  TokenRules rules;
  SequencePages pages;
  int cached_tokens = 0;  // of the prompt, found in the cache
  int computed = 0;       // leading tokens whose keys and values are cached
  bool decoding = false;  // the prefill is over: only the last token is not cached

 private:
  Request request_;
  std::vector<TokenId> tokens_;
  int max_length_;
};

}  // namespace ampflash
