// Finds a given token's logit and rank in each row of logits, as prompt logprobs need. With tensor parallelism the
// logits stay on their cards: PickLogits reads the token's logit from the vocabulary shard that holds it, and after an
// all-gather `rank_tokens` counts in every shard.
#pragma once

#include "kernels/sampling.h"

namespace ampflash {

struct TokenRank {
  float logit;    // set only in the shard that holds the token
  int32_t count;  // this shard's logits that are at least as high. Their sum over all shards is the token's rank
};

struct RankArgs {
  TokenRank* out = nullptr;         // [shards][rows]; only the part of `sampled.shard` is written
  const TokenId* tokens = nullptr;  // [rows]
  SampleArgs sampled;               // a finished `sample` with no penalties, which left soft-capped logits behind

  [[nodiscard]] AMPFLASH_HOST_DEVICE TokenRange own_tokens() const { return sampled.shard_tokens(sampled.shard); }
  [[nodiscard]] AMPFLASH_HOST_DEVICE TokenRank& own(int row) const { return out[sampled.shard * sampled.rows + row]; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE float picked_logit(int row) const {
    return out[tokens[row] / sampled.shard_size * sampled.rows + row].logit;
  }
};

// Launch it with Backend::for_cells over a grid of rows x 1.
struct PickLogits {
  RankArgs args;

  AMPFLASH_HOST_DEVICE void operator()(int row, int /*column*/) const {
    if (args.own_tokens().holds(args.tokens[row])) args.own(row).logit = *args.sampled.logit(row, args.tokens[row]);
  }
};

}  // namespace ampflash
