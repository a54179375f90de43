#pragma once

#include "drafters/drafter.h"

namespace ampflash {

// A drafter's LM head, which proposes the top tokens for each row. Each rank covers its shard of the vocabulary.
class DraftHead {
 public:
  struct Settings {
    int top_count = kProposedTokens;
    float logit_scale = 1;
    float logit_cap = 0;
    Range rare_tokens;  // the ids of seldom-used tokens, which the head skips unless Pass::drafts_rare_tokens is set
  };

  // Some drafters predict only a subset of the target's vocabulary. `target_ids[i]` is then the target's id for the
  // drafter's token i. Pass an empty vector if the two vocabularies are the same.
  DraftHead(const ModelSource& source, const TokenTable& table, std::vector<TokenId> target_ids,
            const Settings& settings);

  [[nodiscard]] const TokenTable& table() const { return table_; }
  [[nodiscard]] std::span<const TokenId> target_ids() const { return target_ids_; }
  // The bytes of this rank's LM head weights for Settings::rare_tokens, and for all other tokens.
  [[nodiscard]] size_t rare_bytes() const { return table_.bytes_of(settings_.rare_tokens); }
  [[nodiscard]] size_t common_bytes() const { return table_.bytes() - rare_bytes(); }
  [[nodiscard]] Proposals proposals(int depth, int block_rows, int first_row) const;
  // Describes the buffer in which a beam search of `depth` steps stores its top tokens.
  [[nodiscard]] Proposals beam_proposals(int depth, int width) const;
  // The same, with the beam's width chosen from the size of `round`, the target's verification pass.
  [[nodiscard]] Proposals beam_proposals(const Pass& round, int depth) const;

  // Applies the LM head to the pass's final hidden states, and returns this rank's shard of the logits. They are in
  // shared scratch memory, so running any model layer overwrites them.
  [[nodiscard]] float* project(const Pass& pass) const;
  // Finds the top tokens of all draft positions at once, for a drafter that predicts them in one pass (DFlash).
  void propose_blocks(const Pass& blocks, float* logits) const { find_best(blocks, logits, best_); }
  // Finds the top tokens of every row. `out` is indexed by [vocabulary shard][row].
  void find_best(const Pass& pass, float* logits, Sampled* out) const;

 private:
  TokenTable table_;
  Settings settings_;
  std::vector<TokenId> target_ids_;
  const TokenId* device_target_ids_;
  const SamplingRow* sampling_;
  float* logits_;
  Sampled* best_;
};

// Loads `stored` as a drafter's LM head. If the target's head has the same weights, returns that head instead, unless a
// copy quantized to `codec` would make drafting read fewer bytes.
TokenTable head_for_drafts(const ModelSource& source, const Target& target, const StoredLinear& stored, Codec codec);

}  // namespace ampflash
