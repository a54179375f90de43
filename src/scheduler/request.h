// What goes into the engine and what comes out. python/ampflash/specs/engine.py explains a request's fields.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/errors.h"
#include "drafters/trace.h"
#include "models/image.h"
#include "scheduler/grammar.h"

namespace ampflash {

using RequestId = int64_t;

struct Request {
  RequestId id = 0;
  std::vector<TokenId> prompt;
  int max_tokens = 0;
  int min_tokens = 0;
  std::vector<TokenId> stop_tokens;
  std::optional<std::vector<TokenId>> allowed_tokens;
  float temperature = 0;
  int top_k = 0;
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;
  int top_logprobs = 0;
  std::optional<int> prompt_logprobs;
  int first_scored = 1;
  bool trace_drafts = false;
  int max_drafts = kMaxDepth;
  int tree_rows = 0;
  // Set on the autotuner's requests that measure the drafter's acceptance rate. They always draft the longest possible
  // chain, and never use prompt lookup.
  bool judges_drafter = false;
  std::vector<std::pair<TokenId, float>> logit_bias;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  std::shared_ptr<Grammar> grammar;
  std::string cache_salt;
  std::vector<int> resume_points;
  bool reports_progress = false;
  std::vector<Image> images;
  bool queue_ahead = true;
};

// Throws InvalidRequest, with a message for the client.
void check_request(const Request& request, int vocab_size, int max_model_len);

template <typename T>
void check_range(const char* field, T value, T lowest, T highest) {
  if (value >= lowest && value <= highest) return;
  throw InvalidRequest(concat(field, " is ", value, " but must be from ", lowest, " to ", highest));
}

struct Token {
  TokenId id = 0;
  float logprob = 0;
  ScoredTokens top;
  int rank = 0;  // 1 if this is the likeliest token at its position, and so on; set only for a prompt's tokens
};

enum class Finish : uint8_t { kNotYet, kStop, kLength, kError };

struct Event {
  RequestId request_id = 0;
  std::vector<Token> prompt_logprobs;
  std::vector<Token> tokens;
  int drafted = 0;
  int accepted = 0;
  std::vector<Draft> drafts;
  Finish finish = Finish::kNotYet;
  std::string error;
  bool internal = false;
  int cached_tokens = 0;
  int prefilled = 0;           // in a prefill step's event: the tokens prefilled so far, cached ones included
  double prefill_seconds = 0;  // from the start of the request's first prefill step to the end of its latest
};

}  // namespace ampflash
