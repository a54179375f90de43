#pragma once

#include <vector>

#include "engine/request.h"

namespace ampflash {

using TokenMask = std::vector<uint32_t>;

// How a request's tokens are to be chosen.
class TokenRules {
 public:
  TokenRules(const Request& request, int vocab_size, int max_model_len);

  // The mask is null where every token is allowed.
  [[nodiscard]] SamplingRow settings_at(int position) const;
  [[nodiscard]] const TokenMask* mask_at(int position) const;

 private:
  SamplingRow settings_;
  int first_stop_position_;
  TokenMask mask_;
  TokenMask mask_without_stops_;
};

}  // namespace ampflash
