// Choosing tokens.
//
// A token is the argmax of logit / temperature + Gumbel noise, and the noise is a function of (seed, position, token).
// So a position gets the same token however it was reached, and a draft is right exactly when it equals that token.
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

// Filters apply in vLLM's order: mask, penalties, temperature, min-p, top-k, top-p. Tokens that tie at a cut all stay.
struct SamplingRow {
  float temperature = 0;  // 0: the likeliest token, the lowest id among equals
  int top_k = 0;          // 0: off
  float top_p = 1;
  float min_p = 0;
  uint64_t seed = 0;
  int position = 0;
  int mask = kNoMask;  // which of SampleArgs::masks
  int top_count = 0;
  Penalties penalties;
};

// Logits here are scaled and capped, but not masked, penalised or tempered.
struct Sampled {
  TokenId token;
  float logit;
  float log_total;  // of exp(logit) over the vocabulary
  std::array<TokenId, kMaxTopLogits> top_ids;
  std::array<float, kMaxTopLogits> top_logits;
};

struct SampleArgs {
  Sampled* out = nullptr;
  float* logits = nullptr;  // [shard][row][shard_size], as an all-gather leaves them; overwritten
  int shard_size = 0;       // a multiple of 128
  int rows = 0;
  int vocab_size = 0;
  float scale = 1;
  float cap = 0;  // 0: none
  const SamplingRow* settings = nullptr;
  const uint32_t* masks = nullptr;  // [mask][mask_words(vocab_size)]; bit t % 32 of word t / 32 allows token t
  const SeenToken* seen = nullptr;
  const RecentTokens* recent = nullptr;  // [row]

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

// No token can win from further below the best than this, in units of the temperature: the noise spans less.
inline constexpr float kNoiseSpan = 26;

AMPFLASH_HOST_DEVICE inline float gumbel_noise(uint64_t seed, int position, TokenId token) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15ULL;
  const uint64_t counter = static_cast<uint64_t>(position) << 32 | static_cast<uint32_t>(token);
  const auto bits = static_cast<uint32_t>(mix_bits(mix_bits(seed + kGolden) + counter * kGolden) >> 32);
  // Rare tokens win on tiny uniforms, which is where floats are finest.
  const float uniform = fminf((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1 - 0x1p-24F);
  return -logf(-log1pf(-uniform));
}

}  // namespace ampflash
