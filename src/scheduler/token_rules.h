#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "scheduler/request.h"

namespace ampflash {

// A round has room for this many tokens with a penalty or bias, summed over its sequences. It is at least the
// vocabulary's size, so that a single sequence always fits.
constexpr size_t max_seen_tokens(int vocab_size) { return std::max(vocab_size, 1 << 18); }

// The token masks and the penalised tokens of all sequences in a batch. Each row's sampling settings index into them.
struct RuleLists {
  std::vector<uint32_t> masks;
  std::vector<SeenToken> seen;
};

// One sequence's draft tree: its last generated token, followed by the draft tokens to verify.
struct DraftTree {
  int first_row = 0;
  std::span<const TokenId> tokens;
  std::span<const uint32_t> ancestors;
};

// One request's sampling state: its settings, penalties, allowed tokens and grammar.
class TokenRules {
 public:
  using Deadline = std::chrono::steady_clock::time_point;

  TokenRules(const Request& request, int vocab_size, int max_model_len);

  // Whether the host must compute a grammar mask for every draft token before sampling. False without a grammar, and
  // for a grammar that `rarely_refuses`, whose tokens are checked after they are sampled.
  [[nodiscard]] bool masks_every_row() const { return grammar_ != nullptr && !grammar_->rarely_refuses(); }
  // Whether the grammar refused the last sampled token. That position must then be sampled again, under a mask.
  [[nodiscard]] bool has_refused() const { return !next_mask_.empty(); }
  [[nodiscard]] size_t seen_count() const { return seen_.size(); }
  // The error message, if the grammar has failed. The request must then end.
  [[nodiscard]] const std::optional<std::string>& failure() const { return failure_; }

  // Writes this request's sampling settings for the next decoding round to `input`, and appends its token masks and
  // penalties to `lists`. If masks_every_row(), the masks come later, from `write_masks`.
  void describe(RoundInput& input, RuleLists& lists) const;
  // Computes the grammar's token mask for each node of the draft tree, until `deadline` passes. The root gets its mask
  // even after the deadline.
  void write_masks(const DraftTree& tree, RuleLists& lists, Deadline deadline);
  // False if `write_masks` skipped node `row` of the draft tree. The token sampled there must then be discarded.
  [[nodiscard]] bool covers(int row) const { return (covered_rows_ >> row & 1U) != 0; }
  // Like `describe`, for the reply's first token, which prefill samples. That token always gets the grammar's mask,
  // because prefill cannot resample a token that the grammar rejects.
  void describe_first(RoundInput& input, RuleLists& lists);

  // Whether the grammar accepts this token as the next one. If it refuses, this computes the mask for sampling again.
  bool admits(TokenId token);
  // Updates the grammar and the penalty counts with a generated token. Not called for the reply's last token.
  void note(TokenId token);

 private:
  using Mask = std::vector<uint32_t>;

  template <typename Work>
  void use_grammar(const Work& work);
  [[nodiscard]] bool is_stop(TokenId token) const;
  int add_mask(const Mask& mask, RuleLists& lists) const;
  void mask_next_token();
  void write_masks_from(int row, const DraftTree& tree, std::span<uint32_t> masks, Deadline deadline);
  void narrow(std::span<uint32_t> mask, int position) const;
  SeenToken& seen(TokenId token);

  SamplingRow settings_;
  int next_position_;
  int first_stop_position_;
  int mask_words_;
  std::vector<TokenId> stop_tokens_;
  Mask allowed_;    // the request's allowed_token_ids; empty if all tokens are allowed
  Mask next_mask_;  // the grammar's mask for the next token only; usually empty, meaning no mask
  uint32_t covered_rows_ = ~0U;
  std::vector<SeenToken> seen_;
  std::shared_ptr<Grammar> grammar_;
  std::optional<std::string> failure_;
};

}  // namespace ampflash
