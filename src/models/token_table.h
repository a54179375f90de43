#pragma once

#include <algorithm>
#include <vector>

#include "models/pass.h"
#include "models/source.h"

namespace ampflash {

// A matrix with a row for each token: an embedding, an output head, or both. Each rank holds a range of the tokens.
class TokenTable {
 public:
  // With `in_halves`, the table is stored as two int4 matrices: the quantized weights, and their quantization error.
  // The LM head then reads the error matrix only for the likeliest tokens: see kernels/refinement.h.
  TokenTable(const ModelSource& source, const StoredLinear& stored, Codec float_codec, bool in_halves = false);

  // Returns `stored` if it is unquantized or in one of ggml's block types. Throws for any other quantization, which is
  // not supported for an embedding.
  static StoredLinear require_floats(const StoredLinear& stored);

  // Looks up the tokens' embeddings and all-reduces them into Activations::branch.
  void embed(const Pass& pass, const TokenId* tokens) const;
  // Like `embed`, but writes to `out` and skips the all-reduce, so a token in another rank's shard gets a row of zeros.
  void embed_own(const Pass& pass, const TokenId* tokens, Bf16* out) const;

  // Writes this rank's logits of `x` to `logits`, as [rows][shard_size()]. For a table in two int4 halves, most logits
  // are approximate. The precise ones are those that can affect sampling with `settings` and the soft cap `cap`. If
  // `settings` is null, the highest few are precise.
  void project(const Pass& pass, const Bf16* x, int rows, float* logits, const SamplingRow* settings = nullptr,
               float cap = 0) const;
  // A cheaper `project` of Activations::normed, for drafts. The tokens in `skipped` get a very low logit, and their
  // weights are not read. That range must start and end at multiples of kStripOutputs. Of a table in two int4 halves,
  // only the first half is used.
  void project_except(const Pass& pass, Range skipped, float* logits) const;

  // Samples a token for each of `request.rows` rows of Activations::normed, from `first_row` on. `request.logits` needs
  // room for padded_size() values per row. The caller need not set the request's shard and vocabulary fields.
  //
  // If `gathers_logits` is true, the ranks all-gather their logits. If it is false, they exchange just a few candidate
  // tokens each, which requires that `request.shortlists` is set and that no row needs_all_logits().
  void sample(const Pass& pass, int first_row, SampleArgs request, bool gathers_logits) const;

  // Returns `request` with its shard and vocabulary fields filled in.
  [[nodiscard]] SampleArgs for_shard(const Pass& pass, SampleArgs request) const;
  // Like `sample`, but with the checkpoint's original weights instead of the quantized ones, for accuracy checks. It is
  // slow, and overwrites Activations::residual, which must have room for kStripOutputs rows.
  void sample_as_stored(const Pass& pass, SampleArgs request) const;

  // Waits for the device, and returns row `row` of the scaled and soft-capped logits that `sample` left in `logits`.
  // That call must have had `rows` rows and a null `request.shortlists`.
  [[nodiscard]] std::vector<float> read_logits(Backend& backend, float* logits, int row, int rows) const;

  // Each rank samples a token for each row from its own logits, as left by `project`, as if they were the whole
  // vocabulary. These tokens, and no logits, are all-gathered into `request.out`, as [ranks][rows]. A token's id is its
  // index within its rank's shard.
  void sample_shards(const Pass& pass, SampleArgs request) const;

  [[nodiscard]] bool is_in_halves() const { return remainders_.inputs > 0; }
  // The bytes of weights that `project` reads. For a table in two int4 halves, this counts only the first half.
  [[nodiscard]] size_t bytes() const { return matrix_.bytes(); }
  // The part of bytes() that holds the weights of `tokens`.
  [[nodiscard]] size_t bytes_of(Range tokens) const {
    return own_part(tokens).count / kStripOutputs * matrix_.strip_bytes();
  }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int shard_size() const { return tokens_.count; }
  [[nodiscard]] int padded_size() const { return shard_size() * ranks_; }
  [[nodiscard]] int tokens_in(int shard) const { return std::clamp(size_ - shard * shard_size(), 0, shard_size()); }

 private:
  // The part of `tokens` that lies in this rank's shard, as indices within the shard.
  [[nodiscard]] Range own_part(Range tokens) const;
  void embed_stored(const Pass& pass, Bf16* out) const;
  void multiply(const Pass& pass, const Bf16* x, int rows, const Matrix& weights, float* logits) const;
  void sample_projected(const Pass& pass, const SampleArgs& request, bool gathers_logits) const;

  StoredLinear stored_;
  int size_;
  int ranks_;
  Range tokens_;
  Matrix matrix_;
  Remainders remainders_;
};

}  // namespace ampflash
