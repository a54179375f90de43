#include "engine/token_rules.h"

#include <algorithm>

namespace ampflash {
namespace {

constexpr float kLowestTemperature = 1e-5F;  // as in vLLM, anything lower is greedy

}  // namespace

TokenRules::TokenRules(const Request& request, int vocab_size, int max_model_len)
    : settings_{.temperature = request.temperature < kLowestTemperature ? 0 : request.temperature,
                .top_k = request.top_k,
                .top_p = request.top_p,
                .min_p = request.min_p,
                .seed = request.seed,
                .top_count = request.top_logprobs},
      first_stop_position_(static_cast<int>(request.prompt.size()) + std::min(request.min_tokens, max_model_len)) {
  if (request.allowed_tokens) {
    mask_.resize(mask_words(vocab_size));
    for (const TokenId token : *request.allowed_tokens) mask_[token / 32] |= 1U << (token % 32);
  }
  if (request.min_tokens > 0) {
    mask_without_stops_ = mask_.empty() ? TokenMask(mask_words(vocab_size), ~0U) : mask_;
    for (const TokenId token : request.stop_tokens) mask_without_stops_[token / 32] &= ~(1U << (token % 32));
  }
}

SamplingRow TokenRules::settings_at(int position) const {
  SamplingRow settings = settings_;
  settings.position = position;
  return settings;
}

const TokenMask* TokenRules::mask_at(int position) const {
  const TokenMask& mask = position < first_stop_position_ ? mask_without_stops_ : mask_;
  return mask.empty() ? nullptr : &mask;
}

}  // namespace ampflash
