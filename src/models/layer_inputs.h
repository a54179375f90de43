#pragma once

#include "models/spec.h"
#include "models/token_table.h"

namespace ampflash {

// Gemma-4 E2B and E4B give every layer a small input of its own, made from the token alone.
class LayerInputs {
 public:
  LayerInputs(Loader& loader, const Checkpoint& checkpoint, const TargetSpec& spec, Shard shard);

  // Takes embedded rows in `branch`, which it keeps, and leaves all layers' inputs in `side`.
  void make(const Pass& pass, const TokenId* tokens) const;

 private:
  const TargetSpec& spec_;
  TokenTable table_;
  Matrix projection_;
  const float* norm_;
};

}  // namespace ampflash
