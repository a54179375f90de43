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
};

struct KvCache {
  const CacheLayout* layout = nullptr;
  std::byte* blocks = nullptr;
  const int32_t* tables = nullptr;

  [[nodiscard]] PagedCache layer(int index) const { return layout->view(index, blocks, tables); }
};

struct Pass {
  Rank& rank;
  Activations activations;
  KvCache cache;
  Sequences sequences;
  bool row_invariant;  // true in rounds, false in prefill
  Arithmetic arithmetic = Arithmetic::kBf16;

  [[nodiscard]] Backend& backend() const { return *rank.backend; }
  [[nodiscard]] int rows() const { return sequences.total_rows; }

  void project(Bf16* out, const Bf16* x, const Matrix& weights, Epilogue epilogue = Epilogue::kBf16) const {
    const int width = epilogue == Epilogue::kBf16 ? weights.outputs : weights.outputs / 2;
    backend().linear({out, width, x, weights.inputs, rows(), weights, epilogue, row_invariant, arithmetic});
  }

  // Each rank holds a part of the branch's output.
  void sum_branch(int64_t width) const {
    rank.collective->all_reduce(activations.branch, rows() * width, row_invariant);
  }
};

}  // namespace ampflash
