// DFlash (arXiv 2602.06036) drafts a block of consecutive tokens in one pass. Its layers read the sequence's last token
// followed by mask tokens, and attend to keys and values made from the target's hidden states. Its variants DFlash2
// (CandidateSelector), DSpark (MarkovHead) and DSpine (CodeBridge) make each draft token depend on the one before.
#pragma once

#include <optional>

#include "drafters/candidate_selector.h"
#include "drafters/code_bridge.h"
#include "drafters/markov_head.h"

namespace ampflash {

// The dataclass of the same name in python/ampflash/specs/models.py explains the fields.
struct DFlashSpec {
  CheckpointSpec checkpoint;
  DecoderSpec decoder;
  std::vector<int> taps;
  int block_size = 0;
  int first_draft_row = 1;
  int depth = 0;
  TokenId mask_token = 0;
  bool own_embedding = false;
  int own_head_size = 0;
  std::vector<float> embedding_scales;
  std::vector<std::vector<TokenId>> probe_prompts;
  std::vector<TokenId> probe_stop_tokens;
  float logit_scale = 1;
  float logit_cap = 0;
  Codec head_codec = Codec::kBf16;
  Range rare_tokens;
  Drafting drafting = Drafting::kChains;
  int markov_rank = 0;
  int selector_rank = 0;
  int selector_top_k = 0;
  int code_size = 0;
  int bridge_rank = 0;

  // The weight format of the variants' per-token tables, and of CodeBridge's matrices. They get int8 even if the LM
  // head is int4, because int4 is too inaccurate for them.
  [[nodiscard]] Codec lookup_codec() const { return head_codec == Codec::kBf16 ? Codec::kBf16 : Codec::kInt8; }

  [[nodiscard]] DrafterDescription describe(const TargetSpec& target, int ranks, CacheCodec codec) const;
  [[nodiscard]] std::unique_ptr<Drafter> load(const ModelSource& source, const Target& target) const;
};

class DFlash final : public Drafter {
 public:
  DFlash(const ModelSource& source, const DFlashSpec& spec, const Target& target);

  void propose(const Pass& round, const RoundStart& start) const override;
  [[nodiscard]] Proposals proposals(const Pass& round) const override;
  [[nodiscard]] std::span<const TokenId> target_ids() const override { return head_.target_ids(); }
  [[nodiscard]] std::span<const int> taps() const override { return spec_.taps; }
  void observe(const Pass& pass, const TokenId* tokens, const Acceptance* accepted) const override;
  void list_path_commits(const KvCache& cache, std::vector<CachePlane>& planes) const override;
  void set_embedding_scale(float scale) override { embedding_scale_ = scale; }
  [[nodiscard]] size_t round_bytes() const override;
  [[nodiscard]] size_t rare_token_bytes() const override { return head_.rare_bytes(); }
  [[nodiscard]] const Decoder* decoder() const override { return &decoder_; }

 private:
  // Where the forward pass leaves each draft position's top tokens, before any rescoring by a variant.
  [[nodiscard]] Proposals of_blocks(const Pass& round) const;

  const DFlashSpec& spec_;
  float embedding_scale_;
  TokenTable embedding_;
  DraftHead head_;
  Range fused_taps_;  // this rank's range of the input features of `fuse_taps_`
  Matrix fuse_taps_;  // projects the concatenated hidden states of the target layers `spec_.taps` to one vector
  const float* context_norm_;
  Decoder decoder_;
  std::optional<MarkovHead> markov_;
  std::optional<CandidateSelector> selector_;
  std::optional<CodeBridge> bridge_;
  RoundRows blocks_;
};

}  // namespace ampflash
