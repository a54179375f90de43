// What the CUDA kernels of Gated DeltaNet keep in DeltaNetArgs::workspace.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/delta_sequence.h"

namespace ampflash::cuda::delta {

inline constexpr int kDim = kDeltaHeadDim;

// One row's output for one head, before its RMSNorm is finished. In a round, two blocks may share a head, and each then
// writes its half here. `values` still lack the norm's factor, which is computed from `squares`: the sum of squares of
// each 32 dimensions of the output before gating.
struct UnscaledOutput {
  static constexpr int kParts = 4;

  float values[kDim];
  float squares[kParts];
};

// Prefill works on chunks of this many tokens. It equals the warp size, because a warp inverts a chunk's triangular
// matrix with one lane for each column.
inline constexpr int kChunk = 32;
// The rows of the matrices below are padded by this many bf16 values. The structs are copied to shared memory as they
// are, where the padding spares ldmatrix bank conflicts.
inline constexpr int kPadding = 8;

// A chunk's normalized queries and keys, for one key head. Rows past the chunk's last token are zero.
struct alignas(16) ChunkKeys {
  Bf16 q[kChunk][kDim + kPadding];
  Bf16 k[kChunk][kDim + kPadding];
};

// One value head's coefficients for a chunk, which can be computed without the state S. Each token updates S by:
//   u = beta * (v - decay * S k);  S = decay * S + u k^T. Its gates give decay and beta.
// Below, i and j are tokens of the chunk, G_i is the sum of the log decays of tokens 0 to i, and
// d(i, j) = exp(G_i - G_j).
struct alignas(16) ChunkMixing {
  // (I + A)^-1 diag(beta), where A(i, j) = beta_i d(i, j) k_i.k_j for j < i, and otherwise 0. It maps the tokens'
  // errors v_i - exp(G_i) S k_i, with S from the chunk's start, to their updates u.
  Bf16 solve[kChunk][kChunk + kPadding];
  Bf16 scores[kChunk][kChunk + kPadding];  // d(i, j) q_i.k_j for j <= i
  float decay_from_start[kChunk];          // exp(G_i)
  float decay_to_end[kChunk];              // d(last, i)
};

// Prefill's two kernels take at most this many sequences in a launch. That bounds the workspace, in which each sequence
// needs room for its extra_chunks().
inline constexpr int kSequencesAtOnce = 4;

// How many chunks a sequence can have beyond rows / kChunk: those for the tokens that it replays from its log, and two
// partial ones, which end where S is stored and at the last row.
constexpr int extra_chunks(int log_tokens) { return ceil_div(log_tokens, kChunk) + 2; }

constexpr size_t chunk_bytes(DeltaNetShape shape) {
  return shape.key_heads * sizeof(ChunkKeys) + shape.value_heads * sizeof(ChunkMixing);
}

void run_round(const DeltaNetArgs& args, const Queue& queue);
void run_prefill(const DeltaNetArgs& args, const Queue& queue);

}  // namespace ampflash::cuda::delta
