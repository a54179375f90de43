// What one pass of a model over a batch works with.
#pragma once

#include <span>

#include "backend/ranks.h"
#include "cache/layout.h"

namespace ampflash {

// The target and the drafter take turns on the same buffers. Each is packed, [rows][its width].
struct Activations {
  float* residual = nullptr;
  Bf16* normed = nullptr;  // the input of a branch
  Bf16* branch = nullptr;  // the output of a branch
  Bf16* wide = nullptr;    // queries, keys and values; the gated product; logits
  Bf16* attended = nullptr;
  Bf16* taps = nullptr;  // the tapped layers' outputs, side by side
  Bf16* side = nullptr;  // every layer's own input; the offsets of a branch's filters
};

struct KvCache {
  const CacheLayout* layout = nullptr;
  std::byte* blocks = nullptr;
  const int32_t* tables = nullptr;

  [[nodiscard]] PagedCache layer(int index) const { return layout->view(index, blocks, tables); }
};

// The faster and less exact ways that a pass takes.
struct Shortcuts {
  Arithmetic products = Arithmetic::kBf16;
  AttentionShortcuts attention;
};

// Rows whose input is not a token's embedding, but what the vision tower made of an image.
struct ImageRows {
  int first_row = 0;
  int rows = 0;
  const Bf16* features = nullptr;
};

struct Pass {
  Rank& rank;
  Activations activations;
  KvCache cache;
  Sequences sequences;
  bool row_invariant;  // true in rounds, false in prefill
  Shortcuts shortcuts;
  const uint32_t* ancestors = nullptr;  // as in AttentionArgs
  const KeySpan* spans = nullptr;       // the same, for layers with a window
  std::span<const ImageRows> images;
  // [sequence]. With it a row is not in the cache, and sees only that many positions before it.
  const int32_t* cached_lengths = nullptr;

  [[nodiscard]] Backend& backend() const { return *rank.backend; }
  [[nodiscard]] int rows() const { return sequences.total_rows; }

  // Each rank holds a part of the branch's output.
  void sum_branch(int64_t width) const {
    rank.collective->all_reduce(activations.branch, rows() * width, row_invariant);
  }
};

}  // namespace ampflash
