#pragma once

#include <algorithm>
#include <vector>

#include "models/pass.h"
#include "weights/loader.h"

namespace ampflash {

// A row for each token, shared out among the ranks: an embedding, an output head, or both.
class TokenTable {
 public:
  // `in_halves` keeps 8 bits as int4 and its remainders, of which a head reads few: see kernels/refinement.h.
  TokenTable(Loader& loader, const StoredLinear& stored, Shard shard, Codec float_codec, bool in_halves = false);

  // Throws unless the table can serve as an embedding.
  static StoredLinear require_floats(const StoredLinear& stored);

  // Leaves the tokens' rows in `branch`.
  void embed(const Pass& pass, const TokenId* tokens) const;
  // Only this rank's tokens; the others' rows are zero.
  void embed_own(const Pass& pass, const TokenId* tokens, Bf16* out) const;

  // This rank's logits of `x`, as [row][shard_size()]. Without `settings`, only the likeliest need be exact.
  void project(const Pass& pass, const Bf16* x, int rows, float* logits, const SamplingRow* settings = nullptr) const;

  // Chooses a token for `request.rows` rows of `normed`, from `first_row` on. The logits pass through `wide`, and the
  // table fills in what `request` must know about them.
  void sample(const Pass& pass, int first_row, SampleArgs request) const;

  // After `sample` of that many rows: one row's logits, scaled and capped. It waits for the device.
  [[nodiscard]] std::vector<float> read_logits(const Pass& pass, int row, int rows) const;

  // Samples what `project` left in `request.logits`, so that no logits travel between ranks. `request.out` is
  // [rank][row], and a shard counts its tokens from 0.
  void sample_shards(const Pass& pass, SampleArgs request) const;

  [[nodiscard]] bool is_in_halves() const { return remainders_.inputs > 0; }
  // That `project` reads.
  [[nodiscard]] size_t bytes() const { return matrix_.bytes(); }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int shard_size() const { return tokens_.count; }
  [[nodiscard]] int tokens_in(int shard) const { return std::clamp(size_ - shard * shard_size(), 0, shard_size()); }
  [[nodiscard]] int filled_shards() const { return ceil_div(size_, shard_size()); }
  [[nodiscard]] int64_t logit_row_bytes() const { return int64_t{matrix_.outputs} * ranks_ * 4; }

 private:
  int size_;
  int ranks_;
  Range tokens_;
  Matrix matrix_;
  Remainders remainders_;
};

}  // namespace ampflash
