// Gated DeltaNet (arXiv 2412.06464), the linear attention of Qwen3.5. This operation is the part between the layer's
// input and output projections.
//
// Each value head has a state matrix S[value][key]. A token's q, k and v pass a causal convolution and SiLU, q and k
// are normalized, and then:  S *= decay;  u = beta * (v - S k);  S += u k^T;  out = RMSNorm(S q) * SiLU(z).
//
// An update of S cannot be undone, yet drafts may be rejected, and the host may even drop tokens that the device has
// accepted. So the stored S leaves out the sequence's latest tokens, and a log holds those tokens' inputs. Each call
// first brings its working copy of S up to date by replaying the log. The replay uses the arithmetic that first
// computed those tokens, so a token's result does not depend on how far the stored S lags.
#pragma once

#include <cmath>

#include "kernels/attention_mask.h"
#include "kernels/operations.h"

namespace ampflash {

inline constexpr int kDeltaHeadDim = 128;
inline constexpr int kDeltaTaps = 4;  // the convolution reads a token and the three before it
// The convolution needs earlier tokens' inputs, so the log also keeps the last kDeltaHistory tokens that S includes.
inline constexpr int kDeltaHistory = kDeltaTaps - 1;
inline constexpr int kMaxLoggedTokens = 128;
inline constexpr float kDeltaL2Epsilon = 1e-6F;            // added to the sum of squares when q and k are normalized
inline constexpr float kDeltaQueryScale = 0.08838834765F;  // 1 / sqrt(kDeltaHeadDim)

// One rank's share of a layer. Value head j uses key head j / (value_heads / key_heads).
struct DeltaNetShape {
  int key_heads = 0;
  int value_heads = 0;

  // A token's inputs are every head's q, then every k, every v and every z. The convolution's channels are q, k and v.
  [[nodiscard]] constexpr int channels() const { return (2 * key_heads + value_heads) * kDeltaHeadDim; }
  [[nodiscard]] constexpr int value_width() const { return value_heads * kDeltaHeadDim; }
  // A token's gates are two numbers for each value head: `a`, which gives the decay, and `b`, which gives beta. All the
  // a's come first, then all the b's.
  [[nodiscard]] constexpr int gate_width() const { return round_up(2 * value_heads, 8); }
  // A token's entry in the log is its q, k and v before the convolution, and then its gates, all in bf16.
  [[nodiscard]] constexpr int log_width() const { return channels() + gate_width(); }
  [[nodiscard]] constexpr int64_t matrix_bytes() const { return int64_t{4} * value_width() * kDeltaHeadDim; }
  [[nodiscard]] constexpr int64_t state_bytes(int log_tokens) const {
    return matrix_bytes() + int64_t{2} * log_tokens * log_width();
  }

  bool operator==(const DeltaNetShape&) const = default;
};

// One layer's recurrent states. A sequence's state is all heads' S in fp32, followed by the log. The log is a ring
// buffer, in which the token at position p has entry p % table.page_tokens. The whole state is a single page, so
// `table.index_mask` is 0. States are aligned to 16 bytes.
struct RecurrentCache {
  std::byte* data = nullptr;
  int64_t page_stride = 0;  // bytes
  PageTable table;          // `page_tokens` is the number of entries in the log, at most kMaxLoggedTokens

  [[nodiscard]] AMPFLASH_HOST_DEVICE std::byte* state(int sequence) const {
    return data + table.pages[sequence * table.stride] * page_stride;
  }
};

// How far one call advances a sequence's stored S. Before the call, S includes the sequence's first `from` tokens, and
// after the call its first `to` tokens.
//
// If `from` is 0, S counts as zero and is not read. Let `start` be the position of the call's first row, and `end` be
// start + the number of rows.
// - Before the call, the log must hold positions [from - kDeltaHistory, start).
// - Afterwards it holds [to - kDeltaHistory, end), so it must have room for those.
// - A round (DeltaNetArgs::row_invariant) also requires `to` <= `start`, and room for [from - kDeltaHistory, end).
// Row i of a draft tree is logged at position start + i whatever its depth, as in the KV cache.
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
  // True in a decoding round, where a sequence has at most kMaxTreeRows rows. False in prefill, where the GPU uses the
  // chunkwise parallel algorithm, whose rounding depends on where the chunks start.
  bool row_invariant = false;
  const uint32_t* ancestors = nullptr;  // the tree mask, as in AttentionArgs; null for chains
  std::byte* workspace = nullptr;       // delta_net_workspace_bytes() of scratch memory; it need not be zeroed
};

// `max_rows` is the most rows in any call, prefill or round. `max_prompts` is the most sequences in a prefill call.
size_t delta_net_workspace_bytes(DeltaNetShape shape, int max_rows, int max_prompts);

}  // namespace ampflash
