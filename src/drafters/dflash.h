// DFlash (arXiv 2602.06036) drafts a whole block in one pass. Its layers read the anchor followed by mask tokens, and
// attend to keys and values made from the target's hidden states.
#pragma once

#include "drafters/drafter.h"
#include "models/target.h"

namespace ampflash {

enum class Drafting : uint8_t { kChains, kTrees, kTreesWithLookup };

// python/ampflash/engine/specs explains the fields.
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
  Drafting drafting = Drafting::kChains;
};

// Throws unless the drafter fits the target.
void check_dflash(const DFlashSpec& spec, const TargetSpec& target, int ranks);

class DFlash final : public Drafter {
 public:
  // It keeps its blocks and their results in `scratch`.
  DFlash(Loader& loader, const Checkpoint& checkpoint, const DFlashSpec& spec, const Target& target, Shard shard,
         Arena& scratch);

  [[nodiscard]] Proposals propose(const Pass& round, const RoundStart& start) const override;
  [[nodiscard]] std::span<const int> taps() const override { return spec_.taps; }
  void observe(const Pass& pass) const override;
  [[nodiscard]] std::vector<Draft> trace(Backend& backend, int sequence, int sequences) const override;
  void set_embedding_scale(float scale) override { embedding_scale_ = scale; }
  [[nodiscard]] size_t round_bytes() const override {
    return decoder_.matrix_bytes() + head_.bytes() + fuse_taps_.bytes();
  }
  [[nodiscard]] const Decoder* decoder() const override { return &decoder_; }

 private:
  const DFlashSpec& spec_;
  float embedding_scale_;
  TokenTable embedding_;
  TokenTable head_;
  std::vector<TokenId> target_ids_;  // of each token of the head
  const TokenId* device_target_ids_;
  Range fused_taps_;
  Matrix fuse_taps_;
  const float* context_norm_;
  Decoder decoder_;

  const SamplingRow* settings_;
  RoundRows blocks_;
  Sampled* proposals_;
};

}  // namespace ampflash
