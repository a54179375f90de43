#pragma once

#include <vector>

#include "cache/block_pool.h"
#include "engine/request.h"

namespace ampflash {

using TokenMask = std::vector<uint32_t>;

// A request on its way through the engine.
class Sequence {
 public:
  Sequence(Request request, int vocab_size, int max_model_len);

  [[nodiscard]] const Request& request() const { return request_; }
  [[nodiscard]] const std::vector<TokenId>& tokens() const { return tokens_; }
  [[nodiscard]] int length() const { return static_cast<int>(tokens_.size()); }

  [[nodiscard]] int max_length() const { return max_length_; }

  // How the token at `position` is to be chosen; the mask is null where every token is allowed.
  [[nodiscard]] SamplingRow settings_at(int position) const;
  [[nodiscard]] const TokenMask* mask_at(int position) const;

  // Returns whether, and why, this token is the last.
  Finish append(TokenId token);

  SequencePages pages;
  int computed = 0;       // leading tokens whose keys and values are cached
  bool decoding = false;  // the prefill is over: only the last token is not cached

 private:
  Request request_;
  std::vector<TokenId> tokens_;
  int first_stop_position_;
  int max_length_;
  TokenMask mask_;
  TokenMask mask_without_stops_;
};

}  // namespace ampflash
