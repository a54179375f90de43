// Gemma-4's multi-token prediction (MTP) drafter, which Google calls the assistant. It drafts one token per step, from
// the previous token and the hidden state that predicted it. It has no KV cache of its own: its queries attend to the
// target model's. All steps use the same position, that of the sequence's last real token.
#pragma once

#include <optional>

#include "drafters/beam.h"
#include "drafters/draft_head.h"
#include "drafters/token_clusters.h"

namespace ampflash {

// The dataclass of the same name in python/ampflash/specs/models.py explains the fields.
struct AssistantSpec {
  CheckpointSpec checkpoint;
  DecoderSpec decoder;
  int depth = 0;
  bool tied_head = true;
  int clusters = 0;
  int kept_clusters = 0;
  Codec head_codec = Codec::kBf16;
  Drafting drafting = Drafting::kChains;

  [[nodiscard]] DrafterDescription describe(const TargetSpec& target, int ranks, CacheCodec codec) const;
  [[nodiscard]] std::unique_ptr<Drafter> load(const ModelSource& source, const Target& target) const;
};

class Assistant final : public Drafter {
 public:
  Assistant(const ModelSource& source, const AssistantSpec& spec, const Target& target);

  void propose(const Pass& round, const RoundStart& start) const override;
  [[nodiscard]] Proposals proposals(const Pass& round) const override;
  [[nodiscard]] std::span<const TokenId> target_ids() const override { return head_.target_ids(); }
  [[nodiscard]] bool reads_final_states() const override { return true; }
  void observe(const Pass& pass, const TokenId* tokens, const Acceptance* accepted) const override;
  [[nodiscard]] size_t round_bytes() const override;
  [[nodiscard]] const Decoder* decoder() const override { return &decoder_; }

 private:
  [[nodiscard]] CachedStates states(const Pass& pass) const;
  [[nodiscard]] std::array<CachePlane, RecallStates::kMaxPlanes> borrowed_planes(const KvCache& cache) const;
  void run_layers(const Pass& step) const;

  const AssistantSpec& spec_;
  const Target& target_;
  DrafterLimits limits_;
  int target_width_;
  Matrix pre_projection_;
  Matrix post_projection_;
  Decoder decoder_;
  DraftHead head_;
  std::optional<TokenClusters> clusters_;

  Beam beam_;
  int32_t* lengths_;
  uint32_t* ancestors_;
  Bf16* inputs_;   // for each row, its token's embedding followed by the hidden state that predicted the token
  Bf16* outputs_;  // for each row, the hidden state that it passes to the next step
};

}  // namespace ampflash
