#include "scheduler/request.h"

#include <algorithm>
#include <limits>
#include <set>

namespace ampflash {
namespace {

void check_tokens(const std::vector<TokenId>& tokens, const char* field, int vocab_size) {
  for (const TokenId token : tokens) {
    if (token >= 0 && token < vocab_size) continue;
    throw InvalidRequest(concat(field, " holds the token id ", token, ", but ids run from 0 to ", vocab_size - 1));
  }
}

void check_allowed(const Request& request, const std::vector<TokenId>& allowed, int vocab_size) {
  check_tokens(allowed, "allowed_token_ids", vocab_size);
  const std::set stops(request.stop_tokens.begin(), request.stop_tokens.end());
  if (std::ranges::all_of(allowed, [&](TokenId token) { return request.min_tokens > 0 && stops.contains(token); })) {
    throw InvalidRequest("allowed_token_ids leaves no token to choose; with min_tokens it needs one that is no stop");
  }
}

}  // namespace

void check_request(const Request& request, int vocab_size, int max_model_len) {
  if (request.prompt.empty()) throw InvalidRequest("the prompt is empty; it needs at least one token");
  if (std::ssize(request.prompt) >= max_model_len) {
    throw InvalidRequest(concat("This model's maximum context length is ", max_model_len,
                                " tokens, the reply included, but the prompt has ", request.prompt.size(),
                                "; shorten it or raise --max-model-len"));
  }
  check_tokens(request.prompt, "the prompt", vocab_size);
  check_tokens(request.stop_tokens, "stop_token_ids", vocab_size);
  if (request.allowed_tokens) check_allowed(request, *request.allowed_tokens, vocab_size);
  constexpr int kAnyCount = std::numeric_limits<int>::max();
  check_range("max_tokens", request.max_tokens, 1, kAnyCount);
  check_range("min_tokens", request.min_tokens, 0, request.max_tokens);
  check_range("temperature", request.temperature, 0.0F, 1e6F);
  check_range("top_k", request.top_k, 0, kAnyCount);
  check_range("top_p", request.top_p, 0.0F, 1.0F);
  check_range("min_p", request.min_p, 0.0F, 1.0F);
  check_range("presence_penalty", request.presence_penalty, -2.0F, 2.0F);
  check_range("frequency_penalty", request.frequency_penalty, -2.0F, 2.0F);
  check_range("repetition_penalty", request.repetition_penalty, 1e-3F, 1e3F);
  for (const auto& [token, bias] : request.logit_bias) {
    check_tokens({token}, "logit_bias", vocab_size);
    check_range("a logit_bias", bias, -100.0F, 100.0F);
  }
  check_range("max_drafts", request.max_drafts, 0, kMaxDepth);
  check_range("tree_rows", request.tree_rows, 0, kMaxTreeRows);
  check_range("top_logprobs", request.top_logprobs, 0, std::min(kMaxTopLogits, vocab_size));
  check_range("first_scored", request.first_scored, 1, kAnyCount);
  check_range("prompt_logprobs", request.prompt_logprobs.value_or(0), 0, std::min(kMaxTopLogits, vocab_size));
}

}  // namespace ampflash
