#pragma once

#include <span>
#include <vector>

#include "drafters/limits.h"
#include "models/target.h"

namespace ampflash {

// What the engine must know of a drafter before it loads anything.
struct DrafterDescription {
  DrafterLimits limits;
  const CheckpointSpec* checkpoint = nullptr;  // null for a drafter without weights
  std::vector<CachedLayer> cached_layers;      // the drafter's KV cache layers, which come after the target's
};

// A model that drafts the target's next tokens. A wrong draft costs time and never changes the answer. This base class
// is the drafter that proposes nothing. Each round calls `propose`, runs the target, and then calls `observe`. Neither
// may wait for the device, since both may be captured in a CUDA graph.
class Drafter : NoCopy {
 public:
  virtual ~Drafter() = default;

  // Queues the drafting. `round` is the target's upcoming verification pass, whose buffers and KV cache the drafter
  // uses.
  virtual void propose(const Pass& /*round*/, const RoundStart& /*start*/) const {}
  // The location and layout of the output of `propose`: the drafter's top tokens for each draft position.
  [[nodiscard]] virtual Proposals proposals(const Pass& /*round*/) const { return {}; }
  // Element i is the target's id for token i of the drafter's LM head. In host memory; empty if there is no LM head.
  [[nodiscard]] virtual std::span<const TokenId> target_ids() const { return {}; }

  // The indices of the target's layers whose outputs the drafter takes as input. The index kEmbeddingTap stands for the
  // token embeddings.
  [[nodiscard]] virtual std::span<const int> taps() const { return {}; }
  // Whether the drafter takes the target's final hidden states as input, for every token of a prompt.
  [[nodiscard]] virtual bool reads_final_states() const { return false; }
  // Called after each forward pass of the target, so that the drafter can cache what it needs from that pass. `tokens`
  // is the pass's input. `accepted` says which drafts each sequence accepted; it is in device memory, and null in
  // prefill. Cache entries for rejected draft tokens are discarded later.
  virtual void observe(const Pass& /*pass*/, const TokenId* /*tokens*/, const Acceptance* /*accepted*/) const {}
  // Appends to `planes` the KV cache buffers in which `observe` caches every row of a draft tree. In each, the engine
  // then moves the accepted tokens' entries to consecutive positions.
  virtual void list_path_commits(const KvCache& /*cache*/, std::vector<CachePlane>& /*planes*/) const {}

  virtual void set_embedding_scale(float /*scale*/) {}

  // The bytes of weights that the drafter reads to make one full-length draft. This leaves out the LM head's rows for
  // seldom-used tokens (DrafterLimits::rare_tokens), which a round may skip.
  [[nodiscard]] virtual size_t round_bytes() const { return 0; }
  // The extra bytes of weights that each forward pass reads if the LM head does not skip the rare tokens.
  [[nodiscard]] virtual size_t rare_token_bytes() const { return 0; }
  // Null for a drafter without layers.
  [[nodiscard]] virtual const Decoder* decoder() const { return nullptr; }
};

// `tokens` is the range of ids that the drafter's LM head may skip. Throws unless it is empty, or lies inside the
// vocabulary with both ends at positive multiples of kStripOutputs.
void check_rare_tokens(Range tokens, int vocab_size);

// A drafter may keep the target's final hidden states as an extra KV cache layer (half as the key, half as the value),
// so that swapping and prefix caching work for them too. `cached_states_layer` gives that layer's shape, and
// `cached_states` views such a layer as whole hidden states.
inline CachedLayer cached_states_layer(int width, int window) {
  return {.kv_heads = 1, .head_dim = width / 2, .window = window};
}
inline CachedStates cached_states(const PagedCache& layer) {
  return {{layer.k.data, layer.k.page_stride, 2 * layer.k.token_stride}, layer.table};
}

// out = x * transpose(weights). It always multiplies in bf16, even if autotuning chose another arithmetic for layers.
void bf16_matmul(Backend& backend, Bf16* out, const Bf16* x, int rows, const Matrix& weights);

// Allocates the buffers for a drafter's input tokens, row starts and sequence lengths.
RoundRows take_block_rows(Scratch& scratch);
// Queues the kernel that writes a drafter's input: each sequence's last token, followed by any mask tokens. Returns the
// drafter's forward pass over that input.
Pass open_blocks(const Pass& round, const BlockArgs& blocks);

}  // namespace ampflash
