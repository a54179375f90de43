// Small operations of the DSpine drafter (see drafters/code_bridge.h), as functors for Backend::for_cells. In DSpine,
// each draft position has a `code`, a short vector that stands for its token. A `message` vector made from that code is
// added to the next position's hidden state.
//
// A `level` is one draft position of one sequence, as in CandidateTable. A `sender` is one candidate for the token
// before a level. Senders are numbered level * CandidateTable::count + the candidate's index. A `block` is one
// sequence's rows in the drafter's pass.
#pragma once

#include "kernels/draft_cells.h"
#include "kernels/layer_cells.h"

namespace ampflash {

// The row of the drafter's pass that holds a level.
AMPFLASH_HOST_DEVICE inline int row_of_level(const Proposals& blocks, int level) {
  return blocks.index(0, level / blocks.depth, 0, level % blocks.depth);
}

// Looks up the codes of known tokens. A token's code is its row of `codebook`, times sqrt(code size).
// - If `candidates.tokens` is null, it is launched over (sequences, code size), and writes the code of each sequence's
//   last token to the first row of its block.
// - Otherwise it is launched over (senders, code size), and writes each sender's code.
struct LookUpCodes {
  Bf16* codes = nullptr;
  Matrix codebook;
  RoundStart start;
  Proposals blocks;
  CandidateTable candidates;

  AMPFLASH_HOST_DEVICE void operator()(int index, int dim) const {
    const bool of_senders = candidates.tokens != nullptr;
    const int level = of_senders ? index / candidates.count : index * blocks.depth;
    const TokenId token =
        level % blocks.depth == 0 ? start.anchor(level / blocks.depth) : candidates.tokens[index - candidates.count];
    const int64_t row = of_senders ? index : index * blocks.block_rows;
    const float code = embedded_value({.tokens = &token, .table = codebook}, 0, dim);
    codes[row * codebook.inputs + dim] = narrowed(code * sqrtf(static_cast<float>(codebook.inputs)));
  }
};

// Computes the message that a row gets from the row before it. Each row's code has been projected to three vectors of
// `rank` values: a term of the row's own gate, a term of the next row's gate, and the value that it sends. `own` and
// `before` point to those of the two rows. message = value * sigmoid(both gate terms + bias).
struct BridgeGate {
  const float* bias = nullptr;
  int64_t rank = 0;

  [[nodiscard]] AMPFLASH_HOST_DEVICE float message(const Bf16* own, const Bf16* before, int dim) const {
    const float gate = to_float(own[dim]) + to_float(before[rank + dim]) + bias[dim];
    return to_float(before[2 * rank + dim]) / (1 + expf(-gate));
  }
};

// Writes the message that each row gets from the row before it, times the RMS of the receiving row's residual stream. A
// block's first row gets zeros. Launched over (rows, gate.rank).
struct PassMessages {
  Bf16* out = nullptr;
  const Bf16* projected = nullptr;
  BridgeGate gate;
  int block_rows = 0;
  const float* residual = nullptr;
  const Bf16* normed = nullptr;  // `residual` divided by its RMS
  int64_t width = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int dim) const {
    const Bf16* own = projected + 3 * gate.rank * row;
    out[row * gate.rank + dim] =
        row % block_rows == 0 ? Bf16{} : narrowed(gate.message(own, own - 3 * gate.rank, dim) * rms(row));
  }

  // Recovers the RMS as `residual` / `normed`, which avoids a sum over the whole row. Any one dimension would do, but
  // using kDims of them averages out the bf16 rounding of `normed`.
  [[nodiscard]] AMPFLASH_HOST_DEVICE float rms(int row) const {
    constexpr int kDims = 8;
    float of_residual = 0;
    float of_normed = FLT_MIN;
    for (int64_t index = row * width; index < row * width + kDims; ++index) {
      of_residual += fabsf(residual[index]);
      of_normed += fabsf(to_float(normed[index]));
    }
    return of_residual / of_normed;
  }
};

// For each candidate token (sender), writes the message that the next draft position would get if that candidate were
// chosen. Launched over (senders, gate.rank).
struct SendMessages {
  Bf16* out = nullptr;
  const Bf16* of_rows = nullptr;  // the projected codes of the pass's rows
  const Bf16* of_senders = nullptr;
  BridgeGate gate;
  Proposals blocks;
  int count = 0;

  AMPFLASH_HOST_DEVICE void operator()(int sender, int dim) const {
    const Bf16* own = of_rows + 3 * gate.rank * row_of_level(blocks, sender / count);
    out[sender * gate.rank + dim] = narrowed(gate.message(own, of_senders + 3 * gate.rank * sender, dim));
  }
};

// Scores each of a level's `count` candidates, once for each of the level's senders. The score is the dot product of
// the candidate's row of the LM head with RMSNorm(the level's state + the sender's update). That product is long, so it
// is split among kParts calls. This takes two launches:
// - kMultiply, over (senders, count * kParts), writes the partial sums.
// - kFinish, over (senders, count), adds them up.
struct ScoreAfterSenders {
  enum class Stage : uint8_t { kMultiply, kFinish };
  static constexpr int kParts = 32;

  struct Sums {
    float dot;
    float squares;
  };

  Stage stage = Stage::kMultiply;
  float* scores = nullptr;
  Sums* parts = nullptr;
  const Bf16* states = nullptr;     // [row of the pass][width]
  const Bf16* updates = nullptr;    // [sender][width]
  const Bf16* head_rows = nullptr;  // [level][candidate][width]
  const float* gains = nullptr;
  int64_t width = 0;
  Proposals blocks;
  int count = 0;

  AMPFLASH_HOST_DEVICE void operator()(int sender, int column) const {
    stage == Stage::kMultiply ? multiply(sender, column) : finish(sender * count + column);
  }

  AMPFLASH_HOST_DEVICE void multiply(int sender, int column) const {
    const int level = sender / count;
    const Bf16* state = states + row_of_level(blocks, level) * width;
    const Bf16* head_row = head_rows + (level * count + column / kParts) * width;
    Sums sums{};
    for (int dim = column % kParts; dim < width; dim += kParts) {
      const float value = to_float(state[dim]) + to_float(updates[sender * width + dim]);
      sums.dot += value * gains[dim] * to_float(head_row[dim]);
      sums.squares += value * value;
    }
    parts[sender * count * kParts + column] = sums;
  }

  AMPFLASH_HOST_DEVICE void finish(int index) const {
    Sums sums{0, FLT_MIN};
    for (int part = index * kParts; part < (index + 1) * kParts; ++part) {
      sums.dot += parts[part].dot;
      sums.squares += parts[part].squares;
    }
    scores[index] = sums.dot / sqrtf(sums.squares / static_cast<float>(width));
  }
};

}  // namespace ampflash
