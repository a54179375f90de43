// Sampling by the Gumbel-max trick.
//
// The sampled token is the argmax of logit / temperature + Gumbel noise, where the noise is a hash of (seed, position,
// token). A position therefore gets the same token with or without speculation, and a draft is accepted exactly when it
// equals that token.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "core/numbers.h"
#include "kernels/penalties.h"

namespace ampflash {

inline constexpr int kMaxTopLogits = 20;
inline constexpr int kMaxVocabSize = 1 << 19;
inline constexpr int kNoMask = -1;
inline constexpr int kShortlistTokens = 64;

// One row's sampling settings. They apply in vLLM's order: mask, penalties, temperature, min-p, top-k, top-p. Tokens
// that tie at a cutoff are all kept.
struct SamplingRow {
  float temperature = 0;  // 0: greedy; ties go to the lowest id
  int top_k = 0;          // 0: off
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;
  int position = 0;
  int mask = kNoMask;  // an index into SampleArgs::masks
  int top_count = 0;
  Penalties penalties;

  // Whether tensor-parallel ranks must all-gather this row's logits, instead of exchanging a few candidate tokens. They
  // must if top-k exceeds the size of a Shortlist, or if top-p is on without top-k and so keeps arbitrarily many.
  [[nodiscard]] AMPFLASH_HOST_DEVICE bool needs_all_logits() const {
    return temperature > 0 && (top_k > 0 ? top_k > kShortlistTokens : top_p < 1);
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE bool shortlists_top_k() const { return temperature > 0 && top_k > 0; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE bool shortlists_fallbacks() const { return temperature > 0 && min_p > 0; }
};

// The sampled token of one row, with the top logits. All logits here are scaled and soft-capped, but have no mask,
// penalty or temperature applied.
struct Sampled {
  TokenId token;
  float logit;
  float log_total;  // the log-sum-exp of the logits over the vocabulary
  std::array<TokenId, kMaxTopLogits> top_ids;
  std::array<float, kMaxTopLogits> top_logits;
};

// The candidate tokens of one vocabulary shard, for one row. Tensor-parallel ranks exchange these instead of logits.
//
// With top-k, the entries are the shard's top k, highest first.
//
// Without top-k, entry 0 is the token that would be sampled from this shard alone. Min-p may reject that token if
// another shard has a much higher logit, so fallbacks follow: entry i + 1 is the token that would be sampled from those
// whose logits exceed entry i's.
struct Shortlist {
  struct Entry {
    TokenId token;
    float logit;      // before penalties, for logprobs
    float penalised;  // the logit after biases and penalties, from which the token is sampled
    float noise;
  };

  // The log-sum-exp and the top logits of this shard alone.
  Sampled summary;
  int count;
  // How many tokens tie at this shard's top-k cutoff. Of those, only the one with the highest Gumbel noise can be
  // sampled, so only it is stored, as the last entry.
  int last_ties;
  // This is room enough for the fallbacks. The token with the n-th highest logit is listed only if it would be sampled
  // from among the top n, which has probability at most 1 / n. Summing that over kMaxVocabSize tokens gives a mean of
  // under 14 entries, and the probability of overflow is below 1e-20.
  std::array<Entry, kShortlistTokens> entries;
};

struct TokenRange {
  TokenId first;
  TokenId end;

  [[nodiscard]] AMPFLASH_HOST_DEVICE bool holds(TokenId token) const { return token >= first && token < end; }
};

struct SampleArgs {
  Sampled* out = nullptr;
  // Shape: [shards][rows][shard_size], as an all-gather leaves it. Sampling overwrites the logits.
  float* logits = nullptr;
  int shard_size = 0;  // a multiple of 128
  int rows = 0;
  int vocab_size = 0;
  float scale = 1;
  float cap = 0;  // the soft cap on logits; 0 for none
  const SamplingRow* settings = nullptr;
  // Bitmasks of allowed tokens, each mask_words(vocab_size) words long. Bit t % 32 of word t / 32 allows token t.
  const uint32_t* masks = nullptr;
  const SeenToken* seen = nullptr;
  // For each row, the tokens to penalise that are too new to be in `seen`, such as the draft tokens before it.
  const RecentTokens* recent = nullptr;
  // For tensor parallelism without an all-gather of logits. If set, sampling reads only vocabulary shard `shard`, and
  // writes each row's candidate tokens here, indexed by [shard][row]. MergeShortlists then picks among all shards'
  // candidates and fills `out`. As an exception, a row that needs_all_logits() is sampled straight into `out`.
  Shortlist* shortlists = nullptr;
  int shard = 0;

  // The row's candidate tokens from one vocabulary shard, or null if the row is sampled from all logits.
  [[nodiscard]] AMPFLASH_HOST_DEVICE Shortlist* shortlist(int row, int of_shard) const {
    return shortlists == nullptr || settings[row].needs_all_logits() ? nullptr : &shortlists[of_shard * rows + row];
  }
  // The token ids in one vocabulary shard. A shard that holds only padding gives an empty range at the shard's start,
  // so `first` is always a multiple of 128, as the GPU kernels need.
  [[nodiscard]] AMPFLASH_HOST_DEVICE TokenRange shard_tokens(int of_shard) const {
    const TokenId first = of_shard * shard_size;
    const TokenId end = first + shard_size < vocab_size ? first + shard_size : vocab_size;
    return {first, end > first ? end : first};
  }
  // The range of token ids that this rank samples `row` from: its own vocabulary shard, or the whole vocabulary.
  [[nodiscard]] AMPFLASH_HOST_DEVICE TokenRange tokens(int row) const {
    return shortlist(row, shard) == nullptr ? TokenRange{0, vocab_size} : shard_tokens(shard);
  }

  [[nodiscard]] AMPFLASH_HOST_DEVICE RowPenalties penalties(int row) const {
    return {settings[row].penalties, seen, recent[row]};
  }

  [[nodiscard]] AMPFLASH_HOST_DEVICE float* logit(int row, TokenId token) const {
    return logits + (int64_t{token / shard_size} * rows + row) * shard_size + token % shard_size;
  }
};

AMPFLASH_HOST_DEVICE constexpr int mask_words(int vocab_size) { return ceil_div(vocab_size, 32); }

inline void set_allowed(uint32_t* mask, TokenId token, bool allowed) {
  const uint32_t bit = 1U << (token % 32);
  mask[token / 32] = allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

inline bool is_allowed(const uint32_t* mask, TokenId token) { return (mask[token / 32] >> (token % 32) & 1U) != 0; }

AMPFLASH_HOST_DEVICE inline float scale_and_cap(float logit, float scale, float cap) {
  return cap > 0 ? cap * tanhf(logit * scale / cap) : logit * scale;
}

// SplitMix64's output function.
AMPFLASH_HOST_DEVICE constexpr uint64_t mix_bits(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

// An upper bound on the difference between two values of gumbel_noise(). A token whose logit is more than kNoiseSpan *
// temperature below the highest can never be sampled, so it may be skipped.
inline constexpr float kNoiseSpan = 26;

AMPFLASH_HOST_DEVICE inline float gumbel_noise(uint64_t seed, int position, TokenId token) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15ULL;
  const uint64_t counter = static_cast<uint64_t>(position) << 32 | static_cast<uint32_t>(token);
  const auto bits = static_cast<uint32_t>(mix_bits(mix_bits(seed + kGolden) + counter * kGolden) >> 32);
  // Gumbel noise is -log(-log(1 - u)) for a uniform u. With 1 - u in place of the usual u, the largest noise comes from
  // u near 0, where floats are most precise. Unlikely tokens need large noise to be sampled, so this keeps their
  // probabilities accurate.
  const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -logf(-log1pf(-uniform));
}

}  // namespace ampflash
