#pragma once

#include "models/token_table.h"

namespace ampflash {

struct AssistantSpec;

// Gemma-4's small MTP drafters group the vocabulary into clusters. They were trained to score the clusters at each
// step, and to draft only tokens from those that score highest.
class TokenClusters {
 public:
  TokenClusters(const ModelSource& source, const AssistantSpec& spec, const TokenTable& head);

  // Scores the clusters from the hidden states in Activations::normed. Then lowers this rank's `logits` enough that no
  // token outside the best clusters is drafted.
  void restrict(const Pass& step, float* logits) const;

 private:
  const AssistantSpec& spec_;
  int shard_size_;
  Matrix centroids_;
  const int32_t* cluster_of_token_;
  float* scores_;
  int32_t* places_;
};

}  // namespace ampflash
