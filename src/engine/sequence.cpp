#include "engine/sequence.h"

#include <algorithm>

namespace ampflash {

Sequence::Sequence(Request request, int vocab_size, int max_model_len)
    : request_(std::move(request)),
      tokens_(std::move(request_.prompt)),
      first_stop_position_(length() + std::min(request_.min_tokens, max_model_len)),
      max_length_(length() + std::min(request_.max_tokens, max_model_len - length())) {
  if (request_.allowed_tokens) {
    mask_.resize(mask_words(vocab_size));
    for (const TokenId token : *request_.allowed_tokens) mask_[token / 32] |= 1U << (token % 32);
  }
  if (request_.min_tokens > 0) {
    mask_without_stops_ = mask_.empty() ? TokenMask(mask_words(vocab_size), ~0U) : mask_;
    for (const TokenId token : request_.stop_tokens) mask_without_stops_[token / 32] &= ~(1U << (token % 32));
  }
}

SamplingRow Sequence::settings_at(int position) const {
  constexpr float kLowestTemperature = 1e-5F;  // as in vLLM, anything lower is greedy
  return {.temperature = request_.temperature < kLowestTemperature ? 0 : request_.temperature,
          .top_k = request_.top_k,
          .top_p = request_.top_p,
          .min_p = request_.min_p,
          .seed = request_.seed,
          .position = position,
          .top_count = request_.top_logprobs};
}

const TokenMask* Sequence::mask_at(int position) const {
  const TokenMask& mask = position < first_stop_position_ ? mask_without_stops_ : mask_;
  return mask.empty() ? nullptr : &mask;
}

Finish Sequence::append(TokenId token) {
  tokens_.push_back(token);
  if (std::ranges::count(request_.stop_tokens, token) > 0) return Finish::kStop;
  return length() == max_length_ ? Finish::kLength : Finish::kNotYet;
}

}  // namespace ampflash
