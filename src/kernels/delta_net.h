// Gated DeltaNet (arXiv 2412.06464), the recurrent mixer of Qwen3.5, between its input and output projections.
//
// Each value head has a state matrix S[value][key]. A token's q, k and v pass a causal convolution and SiLU, q and k
// are normalized, and then:  S *= decay;  u = beta * (v - S k);  S += u k^T;  out = RMSNorm(S q) * SiLU(z).
//
// An update of S cannot be undone, yet drafts are rejected and the host may drop tokens that the device has accepted.
// So the stored S lags behind the sequence, and a log holds the inputs of the tokens since. Each call replays the log
// with the arithmetic that first computed those tokens, so a token's result does not depend on how far S lags.
#pragma once

#include <cmath>

#include "kernels/attention_mask.h"
#include "kernels/operations.h"

namespace ampflash {

inline constexpr int kDeltaHeadDim = 128;
inline constexpr int kDeltaTaps = 4;                  // the convolution reads a token and its three ancestors
inline constexpr int kDeltaHistory = kDeltaTaps - 1;  // so the log also holds this many tokens that S includes
inline constexpr int kMaxLoggedTokens = 128;
inline constexpr float kDeltaL2Epsilon = 1e-6F;            // added to the sum of squares when q and k are normalized
inline constexpr float kDeltaQueryScale = 0.08838834765F;  // 1 / sqrt(kDeltaHeadDim)

// One rank's share of a layer. Value head j uses key head j / (value_heads / key_heads).
struct DeltaNetShape {
  int key_heads = 0;
  int value_heads = 0;

  // A token's inputs are all q, all k, all v (together, the convolution's channels), and then all z.
  [[nodiscard]] constexpr int channels() const { return (2 * key_heads + value_heads) * kDeltaHeadDim; }
  [[nodiscard]] constexpr int value_width() const { return value_heads * kDeltaHeadDim; }
  // A token's gates are each value head's a, which gives the decay, and then each one's b, which gives beta.
  [[nodiscard]] constexpr int gate_width() const { return round_up(2 * value_heads, 8); }
  // A token's entry in the log is its channels before the convolution, and then its gates, in bf16.
  [[nodiscard]] constexpr int log_width() const { return channels() + gate_width(); }
  [[nodiscard]] constexpr int64_t matrix_bytes() const { return int64_t{4} * value_width() * kDeltaHeadDim; }
  [[nodiscard]] constexpr int64_t state_bytes(int log_tokens) const {
    return matrix_bytes() + int64_t{2} * log_tokens * log_width();
  }

  bool operator==(const DeltaNetShape&) const = default;
};

// One layer's state for each sequence: all heads' S in fp32, and then the log, a ring in which position p is entry
// p % table.page_tokens. A sequence has one page, so `table.index_mask` is 0. States are aligned to 16 bytes.
struct RecurrentCache {
  std::byte* data = nullptr;
  int64_t page_stride = 0;  // bytes
  PageTable table;          // `page_tokens` is the log's size, at most kMaxLoggedTokens

  [[nodiscard]] AMPFLASH_HOST_DEVICE std::byte* state(int sequence) const {
    return data + table.pages[sequence * table.stride] * page_stride;
  }
};

// How far one call advances a sequence's stored S: it includes the first `from` tokens before, and `to` after.
//
// If `from` is 0, S counts as zero and is not read. The log must hold the positions from `from - kDeltaHistory` up to
// the call's first row. Afterwards it holds those from `to - kDeltaHistory` to the last row, and that many must fit. A
// round (`row_invariant`) needs more: `to` may not pass its first row, and the ring must have room for everything from
// `from - kDeltaHistory` to the last row. A tree's rows are logged in their order, as keys are cached.
struct StateAdvance {
  int32_t from = 0;
  int32_t to = 0;
};

struct DeltaNetWeights {
  const float* convolution = nullptr;   // [channels][kDeltaTaps]; the last tap multiplies the token itself
  const float* decay_rates = nullptr;   // [value_heads]: -exp(A_log)
  const float* decay_biases = nullptr;  // [value_heads]: dt_bias
  const float* norm = nullptr;          // [kDeltaHeadDim]
  float epsilon = 0;

  // The logarithm of a token's decay: rate * softplus(a + bias).
  [[nodiscard]] AMPFLASH_HOST_DEVICE float log_decay(int head, float a) const {
    const float x = a + decay_biases[head];
    return decay_rates[head] * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
  }
};

struct DeltaNetArgs {
  Bf16* out = nullptr;           // [row][value_width]
  const Bf16* inputs = nullptr;  // [row][channels + value_width]
  const Bf16* gates = nullptr;   // [row][gate_width]
  PartialSums input_sums;        // in a round, `inputs` and `gates` may arrive as split-K partial sums
  PartialSums gate_sums;
  DeltaNetShape shape;
  DeltaNetWeights weights;
  RecurrentCache cache;
  Sequences sequences;
  const StateAdvance* advances = nullptr;  // for each sequence
  // True in a round, where a sequence has at most kMaxTreeRows rows. Prefill uses the chunked form, whose last bits
  // depend on where its chunks start.
  bool row_invariant = false;
  const uint32_t* ancestors = nullptr;  // the tree mask, as in AttentionArgs; null for chains
  std::byte* workspace = nullptr;       // delta_net_workspace_bytes(); its contents do not matter
};

// `max_prompts` is the most sequences of a prefill step. `max_rows` covers rounds too.
size_t delta_net_workspace_bytes(DeltaNetShape shape, int max_rows, int max_prompts);

}  // namespace ampflash
