// For prompt logprobs: finds a given token's logit in each row, and its rank (1 for the likeliest token). With tensor
// parallelism the logits are not gathered. PickLogits reads the token's logit from the vocabulary shard that has it,
// and the cards exchange that one value. In each shard, `rank_tokens` then counts the logits that are at least as high.
#pragma once

#include "kernels/sampling.h"

namespace ampflash {

struct TokenRank {
  float logit;    // set only in the shard that holds the token
  int32_t count;  // how many of this shard's logits are at least the token's; the sum over shards is its rank
};

struct RankArgs {
  TokenRank* out = nullptr;         // [shards][rows]; only the rows of shard `sampled.shard` are written
  const TokenId* tokens = nullptr;  // [rows]
  // The arguments of an earlier `sample` call, whose logits are read. That call must have had no penalties, because
  // sampling applies them to the logits in place.
  SampleArgs sampled;

  [[nodiscard]] AMPFLASH_HOST_DEVICE TokenRange own_tokens() const { return sampled.shard_tokens(sampled.shard); }
  [[nodiscard]] AMPFLASH_HOST_DEVICE TokenRank& own(int row) const { return out[sampled.shard * sampled.rows + row]; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE float picked_logit(int row) const {
    return out[tokens[row] / sampled.shard_size * sampled.rows + row].logit;
  }
};

// For each row, copies the logit of `args.tokens[row]` to `args.out` if this shard holds that token. Launch it with
// Backend::for_cells over a grid of rows x 1.
struct PickLogits {
  RankArgs args;

  AMPFLASH_HOST_DEVICE void operator()(int row, int /*column*/) const {
    if (args.own_tokens().holds(args.tokens[row])) args.own(row).logit = *args.sampled.logit(row, args.tokens[row]);
  }
};

}  // namespace ampflash
