#pragma once

#include <optional>

#include "models/decoder.h"
#include "models/layer_inputs.h"
#include "models/token_table.h"

namespace ampflash {

// One rank's share of the model that is being served.
struct Target {
  Target(Loader& loader, const Checkpoint& checkpoint, const TargetSpec& spec, Shard shard);

  void forward(const Pass& pass, const TokenId* tokens, std::span<const int> taps) const;

  const TargetSpec& spec;
  StoredLinear stored_embedding;
  StoredLinear stored_head;
  TokenTable embedding;
  TokenTable head;
  Decoder decoder;
  std::optional<LayerInputs> layer_inputs;
};

}  // namespace ampflash
