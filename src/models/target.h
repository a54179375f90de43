#pragma once

#include <optional>

#include "models/decoder.h"
#include "models/layer_inputs.h"
#include "models/token_table.h"

namespace ampflash {

// What a prefill pass must produce, besides the KV cache's entries.
struct PrefillOutputs {
  std::span<const int> taps;
  // Whether to write the final norm's output for every row, to Activations::normed.
  bool hidden_states = false;
  // The rows that get logits, in ascending order. The last layers run on only these rows, in a separate pass,
  // `logit_pass`. The rows' final hidden states end up in that pass's Activations::normed.
  std::span<const int> logit_rows;
  const Pass& logit_pass;
};

// One rank's share of the model that is being served, which speculative decoding calls the target.
struct Target {
  Target(const ModelSource& source, const TargetSpec& spec);

  // Embeds the tokens and runs Decoder::forward.
  void forward(const Pass& pass, const TokenId* tokens, std::span<const int> taps) const;
  // Like `forward`, but skips work that neither the KV cache nor `outputs` needs.
  void prefill(const Pass& pass, const TokenId* tokens, const PrefillOutputs& outputs) const;

  const TargetSpec& spec;
  // The checkpoint's embedding and LM head. A drafter compares its own with them at load, and shares any that match.
  StoredLinear stored_embedding;
  StoredLinear stored_head;
  TokenTable embedding;
  TokenTable head;
  Decoder decoder;
  std::optional<LayerInputs> layer_inputs;

 private:
  void embed(const Pass& pass, const TokenId* tokens) const;
};

}  // namespace ampflash
