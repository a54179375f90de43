#include "drafters/drafter.h"

#include "core/errors.h"

namespace ampflash {

void check_rare_tokens(Range tokens, int vocab_size) {
  const bool is_aligned = tokens.first % kStripOutputs == 0 && tokens.count % kStripOutputs == 0;
  if (tokens.count == 0 ||
      (is_aligned && tokens.first > 0 && tokens.count > 0 && tokens.count <= vocab_size - tokens.first))
    return;
  throw Error(concat("rare_tokens must lie inside the vocabulary, between positive multiples of ", kStripOutputs));
}

void bf16_matmul(Backend& backend, Bf16* out, const Bf16* x, int rows, const Matrix& weights) {
  backend.linear({.out = out,
                  .out_stride = weights.outputs,
                  .x = x,
                  .x_stride = weights.inputs,
                  .rows = rows,
                  .weights = weights,
                  .row_invariant = rows <= kMaxLogitRows});
}

RoundRows take_block_rows(Scratch& scratch) {
  return {scratch.take<TokenId>(kMaxLogitRows), scratch.take<int32_t>(kMaxLogitRows + 1),
          scratch.take<int32_t>(kMaxLogitRows)};
}

Pass open_blocks(const Pass& round, const BlockArgs& blocks) {
  round.backend().open_blocks(blocks);
  const int sequences = blocks.start.sequences;
  Pass pass = round;
  pass.sequences = {blocks.out.row_starts,         blocks.out.lengths, sequences,
                    sequences * blocks.block_rows, blocks.block_rows,  round.sequences.max_length};
  pass.ancestors = nullptr;
  return pass;
}

}  // namespace ampflash
