#pragma once

#include "models/pass.h"
#include "weights/loader.h"

namespace ampflash {

// A row for each token, shared out among the ranks: an embedding, an output head, or both.
class TokenTable {
 public:
  TokenTable(Loader& loader, const StoredLinear& stored, Shard shard, Codec float_codec);

  // Throws unless the table can serve as an embedding.
  static StoredLinear require_floats(const StoredLinear& stored);

  // Leaves the tokens' rows in `branch`.
  void embed(const Pass& pass, const TokenId* tokens) const;

  // Chooses a token for `request.rows` rows of `normed`, from `first_row` on. The logits pass through `wide`, and the
  // table fills in what `request` must know about them.
  void sample(const Pass& pass, int first_row, SampleArgs request) const;

  [[nodiscard]] int64_t logit_row_bytes() const { return int64_t{matrix_.outputs} * ranks_ * 4; }

 private:
  int size_;
  int ranks_;
  Range tokens_;
  Matrix matrix_;
};

}  // namespace ampflash
