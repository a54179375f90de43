// The layers' operations, as every back end takes them. Pointers are the back end's; strides count elements.
#pragma once

#include <array>
#include <cstdint>

#include "core/numbers.h"
#include "kernels/attention.h"
#include "kernels/matrix.h"

namespace ampflash {

inline constexpr int kMaxHiddenSize = 8192;
inline constexpr int kMaxRanks = 8;

// Copies a row of a bf16 table for each token. Tokens that belong to another rank give zeros.
struct EmbedArgs {
  Bf16* out = nullptr;  // [rows][table.inputs]
  const TokenId* tokens = nullptr;
  int rows = 0;
  Matrix table;
  TokenId first_token = 0;
};

// The gated epilogues read outputs 2i and 2i + 1 as gate and up, and write half as many values, in bf16.
enum class Epilogue : uint8_t { kBf16, kFloat, kGatedGelu, kGatedSilu };

// out = x * transpose(weights), summed in fp32.
struct LinearArgs {
  void* out = nullptr;
  int64_t out_stride = 0;
  const Bf16* x = nullptr;
  int64_t x_stride = 0;
  int rows = 0;
  Matrix weights;
  Epilogue epilogue = Epilogue::kBf16;
  bool row_invariant = false;  // a row's bits then do not depend on the other rows or their number
};

// Everything between two branches of a layer:
//   residual = (residual + branch_norm(branch)) * scale;  tap = residual;  normed = next_norm(residual)
struct AddNormArgs {
  Bf16* normed = nullptr;  // like `residual` and `branch`, [rows][width]
  float* residual = nullptr;
  const Bf16* branch = nullptr;
  int rows = 0;
  int width = 0;
  bool starts_stream = false;          // the old residual counts as zero
  const float* branch_norm = nullptr;  // optional
  float scale = 1;
  const float* next_norm = nullptr;
  float epsilon = 0;
  Bf16* tap = nullptr;  // optional
  int64_t tap_stride = 0;
};

// Normalises and rotates each head, leaves the queries in place and writes keys and values to the cache.
struct RotateArgs {
  Bf16* q = nullptr;  // [row][head][head_dim], like k and v
  const Bf16* k = nullptr;
  const Bf16* v = nullptr;
  int64_t row_stride = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  const float* q_norm = nullptr;  // optional, with k_norm
  const float* k_norm = nullptr;
  bool normalise_values = false;
  float epsilon = 0;
  const float* frequencies = nullptr;  // [head_dim / 2]
  float magnitude = 1;
  PagedCache cache;  // with compact keys, the queries take over k_norm where keys do not turn
  Sequences sequences;
};

// The pairs of a compact key that turn, and so are stored.
inline constexpr int kCompactKeyPairs = kCompactKeyDims / 2;

AMPFLASH_HOST_DEVICE inline Bf16* cached_head(const PagedTensor& tensor, const PageTable& table, int sequence,
                                              int position, int head) {
  const int64_t page = table.pages[sequence * table.stride + (position / table.page_tokens & table.index_mask)];
  return static_cast<Bf16*>(tensor.data) + page * tensor.page_stride +
         position % table.page_tokens * tensor.token_stride + head * tensor.head_stride;
}

// Replaces each part by the sum of all: the all-reduce of ranks that share memory.
struct SumPartsArgs {
  std::array<Bf16*, kMaxRanks> parts{};
  int part_count = 0;
  int64_t size = 0;  // even
};

}  // namespace ampflash
