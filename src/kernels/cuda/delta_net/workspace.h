// What the CUDA kernels of Gated DeltaNet keep in DeltaNetArgs::workspace.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/delta_sequence.h"

namespace ampflash::cuda::delta {

inline constexpr int kDim = kDeltaHeadDim;

// In a round: a row's gated output for one head, before the RMSNorm's factor, and the sums of squares that give it.
struct UnscaledOutput {
  static constexpr int kParts = 4;

  float values[kDim];
  float squares[kParts];
};

// Prefill works on chunks of this many tokens. A warp inverts a chunk's triangular matrix with a lane for each column.
inline constexpr int kChunk = 32;
// Rows are padded by 16 bytes, so that ldmatrix meets no bank conflicts once a record is copied to shared memory.
inline constexpr int kPadding = 8;

// A chunk's normalized queries and keys, for one key head. Rows past the chunk's last token are zero.
struct alignas(16) ChunkKeys {
  Bf16 q[kChunk][kDim + kPadding];
  Bf16 k[kChunk][kDim + kPadding];
};

// All that one value head needs to know about a chunk, and that does not depend on the state. With G the running sum
// of log decays within the chunk, and d(i, j) = exp(G_i - G_j):
struct alignas(16) ChunkMixing {
  // (I + A)^-1 diag(beta), where A(i, j) = beta_i d(i, j) k_i.k_j for j < i. It turns prediction errors into updates.
  Bf16 solve[kChunk][kChunk + kPadding];
  Bf16 scores[kChunk][kChunk + kPadding];  // d(i, j) q_i.k_j for j <= i
  float decay_from_start[kChunk];          // exp(G_i)
  float decay_to_end[kChunk];              // d(last, i)
};

// One pair of prefill launches takes at most this many sequences, which bounds the room for their partial chunks.
inline constexpr int kSequencesAtOnce = 4;

// How many chunks a sequence can have beyond rows / kChunk: those of its logged tokens, and two partial ones.
constexpr int extra_chunks(int log_tokens) { return ceil_div(log_tokens, kChunk) + 2; }

constexpr size_t chunk_bytes(DeltaNetShape shape) {
  return shape.key_heads * sizeof(ChunkKeys) + shape.value_heads * sizeof(ChunkMixing);
}

void run_round(const DeltaNetArgs& args, const Queue& queue);
void run_prefill(const DeltaNetArgs& args, const Queue& queue);

}  // namespace ampflash::cuda::delta
