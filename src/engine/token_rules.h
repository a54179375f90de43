#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/request.h"

namespace ampflash {

// The lists that the SamplingRows of one step point into.
struct RuleLists {
  std::vector<uint32_t> masks;
  std::vector<SeenToken> seen;
};

// One sequence's rows in a round.
struct DraftTree {
  int first_row = 0;
  std::span<const TokenId> tokens;
  std::span<const uint32_t> ancestors;
};

// How a request's tokens are to be chosen.
class TokenRules {
 public:
  TokenRules(const Request& request, int vocab_size, int max_model_len);

  [[nodiscard]] bool has_grammar() const { return grammar_ != nullptr; }
  [[nodiscard]] size_t seen_count() const { return seen_.size(); }
  // Why the grammar has given up, if it has. The request must then end.
  [[nodiscard]] const std::optional<std::string>& failure() const { return failure_; }

  // Fills in the rules for the tokens from the next one on, and adds to the lists. With a grammar each row takes the
  // mask of its own number, which `write_masks` must fill.
  void describe(RoundInput& input, RuleLists& lists) const;
  void write_masks(const DraftTree& tree, RuleLists& lists);

  // Takes each token of the reply but the last.
  void note(TokenId token);

 private:
  using Mask = std::vector<uint32_t>;

  void write_masks_from(int row, const DraftTree& tree, std::span<uint32_t> masks);
  void narrow(std::span<uint32_t> mask, int position) const;
  SeenToken& seen(TokenId token);

  SamplingRow settings_;
  int next_position_;
  int first_stop_position_;
  int mask_words_;
  std::vector<TokenId> stop_tokens_;
  Mask allowed_;  // empty: every token
  std::vector<SeenToken> seen_;
  std::shared_ptr<Grammar> grammar_;
  std::optional<std::string> failure_;
};

}  // namespace ampflash
