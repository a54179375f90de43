#include "engine/sequence.h"

#include <algorithm>

namespace ampflash {

Sequence::Sequence(Request request, int vocab_size, int max_model_len)
    : rules(request, vocab_size, max_model_len),
      request_(std::move(request)),
      tokens_(std::move(request_.prompt)),
      max_length_(length() + std::min(request_.max_tokens, max_model_len - length())) {}

Finish Sequence::append(TokenId token) {
  tokens_.push_back(token);
  if (std::ranges::count(request_.stop_tokens, token) > 0) return Finish::kStop;
  return length() == max_length_ ? Finish::kLength : Finish::kNotYet;
}

}  // namespace ampflash
