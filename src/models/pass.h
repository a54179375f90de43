// Everything that one forward pass of a model needs besides its weights.
#pragma once

#include <algorithm>
#include <span>

#include "backend/ranks.h"
#include "cache/layout.h"

namespace ampflash {

// The activation buffers of a forward pass. `residual`, `normed` and `branch` have the shape [tokens][hidden size].
struct Activations {
  float* residual = nullptr;
  Bf16* normed = nullptr;  // the input of attention or an MLP; after the last layer, the model's output
  Bf16* branch = nullptr;  // the output of attention or an MLP, before it is added to `residual`
  // The hidden states that a drafter reads from some of the target's layers. Shape: [rows][those layers][hidden size].
  Bf16* taps = nullptr;
};

struct KvCache {
  const CacheLayout* layout = nullptr;
  std::byte* blocks = nullptr;
  const int32_t* tables = nullptr;

  [[nodiscard]] PagedCache layer(int index) const { return layout->view(index, blocks, tables); }
  [[nodiscard]] RecurrentCache recurrent(int index) const { return layout->state_view(index, blocks, tables); }
};

// The lower-precision modes that matmuls and attention may use for speed. Autotuning or the user's flags choose them.
struct Shortcuts {
  Arithmetic matmuls = Arithmetic::kBf16;
  AttentionShortcuts attention;
};

// Rows whose input is the vision tower's output for an image, in place of token embeddings.
struct ImageRows {
  int first_row = 0;
  int rows = 0;
  const Bf16* features = nullptr;
};

// How many layers have an entry in Pass::distinct_experts.
inline constexpr int kCountedLayers = 64;

struct Pass {
  Rank& rank;
  Activations activations;
  KvCache cache;
  Sequences sequences;
  // Batch invariance: a token's result must not depend on the rest of the batch. True in decoding, false in prefill.
  bool row_invariant;
  Shortcuts shortcuts;
  const StateAdvance* advances = nullptr;  // for each sequence, how far to advance its recurrent state
  const uint32_t* ancestors = nullptr;     // the tree mask; see AttentionArgs
  const KeySpan* spans = nullptr;          // lets an image's tokens attend to each other both ways, in sliding layers
  std::span<const ImageRows> images;
  RopePositions rope_positions;
  // Set for a drafter that attends to the target's KV cache and writes no keys itself. Holds the number of cached
  // positions to attend to, for each sequence.
  const int32_t* cached_lengths = nullptr;
  bool keys_are_cached = false;    // an earlier pass has written these rows' keys and values to the KV cache
  bool drafts_rare_tokens = true;  // if false, a drafter's LM head skips DrafterLimits::rare_tokens
  bool fuses_matmuls = false;      // consecutive matmuls and norms may run as one kernel
  // If not null, layer i writes to element i how many distinct experts the round's rows chose in that layer.
  int32_t* distinct_experts = nullptr;

  // Set only by autotuning: the pass's tokens, in host memory. Their embeddings are then read unquantized from the
  // checkpoint, which gives a reference for measuring the quantized embedding table's error.
  const TokenId* stored_tokens = nullptr;

  [[nodiscard]] Backend& backend() const { return *rank.backend; }
  [[nodiscard]] int rows() const { return sequences.total_rows; }

  // All-reduces `activations.branch`, a sublayer's output, which has `width` values in each row.
  void all_reduce_branch(int64_t width) const {
    rank.collective->all_reduce(activations.branch, rows() * width, row_invariant);
  }
};

// Queues a copy of the listed rows of `from` to the first rows of `to`. `rows` must be in ascending order. `to` may
// equal `from`.
template <typename T>
void gather_rows(Backend& backend, T* to, const T* from, std::span<const int> rows, int64_t width) {
  const auto units = static_cast<int>(width * sizeof(T) / sizeof(uint16_t));
  const auto end = static_cast<int>(rows.size());
  for (int first = 0; first < end;) {
    // One launch copies its rows in parallel, so in place it must not overwrite any row that it reads. It writes from
    // row `first` on and reads from rows[first] on, which limits it to rows[first] - first rows. If that is 0, the row
    // is already in place.
    const int count = std::min({end - first, GatherRows::kMost, to == from ? rows[first] - first : end});
    GatherRows task{to + first * width, from, units};
    std::copy_n(&rows[first], count, task.rows.begin());
    if (count > 0) backend.for_cells(count, units, task);
    first += std::max(count, 1);
  }
}

}  // namespace ampflash
