#pragma once

#include <vector>

#include "models/micro_batch.h"

namespace ampflash {

// The residual stream of one forward pass. It hides two optimisations from the layers' code:
//
// Fusion. `add_branch`, `scale`, `copy_to` and `normalize` only record what to do. They run as one kernel, always in
// that order, when the next sublayer (attention or MLP) reads its input.
//
// Micro-batches. Prefill on several cards may split its tokens into two halves, so that one half is computed while the
// other is being all-reduced.
class ResidualStream {
 public:
  ResidualStream(const Pass& pass, int width, float norm_epsilon);

  [[nodiscard]] const Pass& pass() const { return pass_; }

  // Initialises the residual stream to the embeddings in Activations::branch, times `embedding_scale`.
  void start(float embedding_scale);
  // Adds the previous sublayer's output to the stream. If `gains` is not null, an RMSNorm with those weights is applied
  // to that output first.
  void add_branch(const float* gains);
  void scale(float factor) { fused_.scale = factor; }
  // Also writes the stream to `out` in bf16, with rows `stride` values apart.
  void copy_to(Bf16* out, int64_t stride);
  // Makes the next sublayer's input the RMSNorm of the stream, with the weights `gains`.
  void normalize(const float* gains) { fused_.next_norm = gains; }
  // Makes the pending norm also write two more RMSNorms of the stream, each with its own weights, for the next
  // sublayer. Every micro-batch writes from row 0 of these buffers, and so overwrites the previous micro-batch's rows.
  void also_normalize(const std::array<NormedCopy, 2>& copies) { copies_ = copies; }

  // For each micro-batch, runs the pending residual add and norm, and then calls `work(batch)`.
  template <typename Work>
  void for_each_micro_batch(const Work& work) {
    for (MicroBatch& batch : batches_) {
      prepare_input(batch);
      work(batch);
    }
    has_pending_add_ = false;
    copies_ = {};
  }
  // Runs the pending add and norm now, so that Activations::normed is ready for all rows.
  void flush() {
    for_each_micro_batch([](MicroBatch&) {});
  }
  // A sublayer's input projection: multiplies the normed stream by `weights`. May leave split-K partial sums in `out`.
  PartialSums project_input(Bf16* out, const Matrix& weights);
  // A sublayer's output projection: multiplies `x` by `weights` into Activations::branch, and starts the all-reduce.
  void write_branch(const Bf16* x, const Matrix& weights);

 private:
  void prepare_input(MicroBatch& batch) const;

  const Pass& pass_;
  std::vector<MicroBatch> batches_;
  AddNormArgs fused_;
  std::array<NormedCopy, 2> copies_{};
  bool has_pending_add_ = false;
};

}  // namespace ampflash
