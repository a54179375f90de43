#pragma once

#include "drafters/drafter.h"
#include "models/token_table.h"

namespace ampflash {

// A drafter's output head, and the proposals that come of its logits. Each rank ranks its own shard of the tokens.
class DraftHead {
 public:
  struct Settings {
    int top_count = kProposedTokens;
    float logit_scale = 1;
    float logit_cap = 0;
  };

  // Without `target_ids`, one for each row of the table, the rows are the target's tokens.
  DraftHead(Loader& loader, const TokenTable& table, std::vector<TokenId> target_ids, const Settings& settings,
            Arena& scratch);

  [[nodiscard]] const TokenTable& table() const { return table_; }
  [[nodiscard]] Proposals proposals(int depth, int block_rows, int first_row) const;

  // Leaves this rank's logits of the rows of `normed` in `wide`, and returns them.
  [[nodiscard]] float* project(const Pass& pass) const;
  // Makes all proposals at once, from the logits of whole blocks.
  void rank_blocks(const Pass& blocks, float* logits) const { rank(blocks, logits, best_); }
  // Makes those at `chains.depth`, from one row of logits for each sequence.
  void extend_chains(const Pass& step, float* logits, ExtendChains chains) const;

  [[nodiscard]] std::vector<Draft> trace(Backend& backend, const Proposals& proposals, int sequence,
                                         int sequences) const;

 private:
  void rank(const Pass& pass, float* logits, Sampled* out) const;

  TokenTable table_;
  Settings settings_;
  std::vector<TokenId> target_ids_;
  const TokenId* device_target_ids_;
  const SamplingRow* sampling_;
  Sampled* best_;
  Sampled* step_;
};

}  // namespace ampflash
