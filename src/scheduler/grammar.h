#pragma once

#include <cstdint>
#include <span>

#include "core/no_copy.h"
#include "core/numbers.h"

namespace ampflash {

// Constrains which tokens may come next in a reply, from its first token on. Only one thread uses a grammar at a time.
// If a method throws InvalidRequest, the request that uses this grammar fails, and other requests go on.
class Grammar : NoCopy {
 public:
  virtual ~Grammar() = default;

  // Sets bit t % 32 of word t / 32 for each token t that may come next, and clears the other bits. If the text may end
  // here, the allowed tokens include one of the request's stop tokens.
  virtual void write_mask(std::span<uint32_t> mask) = 0;
  // Moves the grammar past `token`, which the mask must allow. Never called with a stop token.
  virtual void advance(TokenId token) = 0;
  // Undoes the latest `advance` that is not yet undone. Only draft tokens are undone, so a grammar need remember only
  // its last kMaxDepth advances.
  virtual void retreat() = 0;

  // True if the model nearly always obeys the grammar unaided. Tokens are then sampled without a mask and checked
  // afterwards, so the device never waits for the host to compute masks. A token that fails the check is sampled again
  // with the mask.
  [[nodiscard]] virtual bool rarely_refuses() const { return false; }
  // Whether the mask would allow this token. It is far cheaper than computing the mask. It is called only if
  // `rarely_refuses` returns true.
  virtual bool allows(TokenId /*token*/) { return true; }
};

}  // namespace ampflash
