#pragma once

#include <vector>

#include "runtime/step_buffers.h"

namespace ampflash {

// The model's prediction of one prompt token. `sampled.token` and `sampled.logit` describe the token that is in the
// prompt, not a sampled one.
struct PromptScore {
  Sampled sampled;
  int rank = 0;  // how many tokens of the vocabulary are at least as likely as the prompt's, itself included
};

// Computes prompt logprobs on one rank. The logits of a whole prefill chunk would take gigabytes, so they are computed
// for at most kMaxLogitRows tokens at a time, in the logits buffer that decoding uses.
class PromptScorer {
 public:
  PromptScorer(Scratch& scratch, const TokenTable& head, const StepBuffers& buffers, int ranks);

  // Returns the prompt logprobs of each chunk in `step`. Activations::normed must hold every token's final hidden
  // state. Waits for the device, and overwrites the sampling settings in device memory.
  [[nodiscard]] std::vector<std::vector<PromptScore>> score(const Pass& pass, const Step& step) const;

 private:
  // A row of the forward pass that needs a prompt logprob, which is the logprob of `next_token` in that row's logits.
  // The result is appended to `scores`.
  struct Row {
    int index;
    TokenId next_token;
    int top_count;
    std::vector<PromptScore>* scores;
  };

  void score_slice(const Pass& pass, std::span<const Row> rows) const;

  const TokenTable& head_;
  const StepBuffers& buffers_;
  TokenId* tokens_;
  TokenRank* ranks_;
};

}  // namespace ampflash
