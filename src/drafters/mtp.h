// The multi-token prediction (MTP) layer that comes with a Qwen3.5 checkpoint. It is one decoder layer with a KV cache
// of its own. From the target's final hidden state at position t and the embedding of token t + 1, it predicts token
// t + 2 through the target's LM head. Further drafts use its own output in place of the target's state.
//
// Its KV cache entry at position t depends on token t + 1. Prompts that share a cached prefix may continue it with
// different tokens, so the entry at a sequence's last cached position may be wrong. The next pass therefore always
// rewrites that entry, from the target's hidden state at that position, which is cached for this purpose.
#pragma once

#include "drafters/beam.h"
#include "drafters/draft_head.h"

namespace ampflash {

// The dataclass of the same name in python/ampflash/specs/models.py explains the fields.
struct MtpSpec {
  CheckpointSpec checkpoint;
  DecoderSpec decoder;
  int depth = 0;
  Codec head_codec = Codec::kBf16;
  Range rare_tokens;
  Drafting drafting = Drafting::kChains;

  [[nodiscard]] DrafterLimits limits() const;
  [[nodiscard]] DrafterDescription describe(const TargetSpec& target, int ranks, CacheCodec codec) const;
  [[nodiscard]] std::unique_ptr<Drafter> load(const ModelSource& source, const Target& target) const;
};

}  // namespace ampflash
