// The arguments of the layers' operations, shared by all back ends. Pointers point to the back end's memory, and
// strides count elements.
#pragma once

#include <array>
#include <cstdint>

#include "core/numbers.h"
#include "kernels/attention_mask.h"
#include "kernels/matrix.h"
#include "kernels/remainders.h"

namespace ampflash {

inline constexpr int kMaxHiddenSize = 8192;
inline constexpr int kMaxRanks = 8;

// Embedding lookup. The table is in bf16, symmetric int4 or int8, or one of ggml's types. With tensor parallelism a
// rank holds only `table.outputs` tokens, starting at `first_token`, and writes zeros for any other token.
struct EmbedArgs {
  Bf16* out = nullptr;  // [rows][table.inputs]
  const TokenId* tokens = nullptr;
  int rows = 0;
  Matrix table;
  TokenId first_token = 0;
  Remainders remainders;  // optional for an int4 `table`: its quantization error, in int4, which is added back
};

AMPFLASH_HOST_DEVICE inline float embedded_value(const EmbedArgs& args, int row, int input) {
  const int output = args.tokens[row] - args.first_token;
  if (output < 0 || output >= args.table.outputs) return 0;
  const MatrixFormat& format = args.table.format;
  const std::byte* tile = args.table.tile(output / kStripOutputs, input / format.tile_inputs());
  const int column = output % kStripOutputs;
  if (format.codec == Codec::kGgml) return ggml_weight(format.ggml, tile, column, input % format.tile_inputs());
  const int word_row = input % format.tile_inputs() / format.word_inputs();
  const uint32_t code = reinterpret_cast<const uint32_t*>(tile)[word_row * kStripOutputs + column] >>
                        code_shift(format.bits(), input % format.word_inputs());
  if (format.codec == Codec::kBf16) return to_float(Bf16{static_cast<uint16_t>(code)});
  const int group = input % format.tile_inputs() / format.group_size;
  const uint16_t bits = reinterpret_cast<const uint16_t*>(tile + kTileCodeBytes)[group * kStripOutputs + column];
  const float scale = format.bf16_scales ? to_float(Bf16{bits}) : to_float(Fp16{bits});
  switch (format.codec) {
    case Codec::kInt8:
      return static_cast<float>(static_cast<int8_t>(code)) * scale;
    case Codec::kInt4:
    case Codec::kBf16:
    case Codec::kFp8:
    case Codec::kGgml:
      break;  // only int4 gets here: bf16 and ggml returned above, and embeddings are never FP8
  }
  return Remainders::int4_level(code) * scale + (args.remainders.inputs > 0 ? args.remainders.value(output, input) : 0);
}

// A matmul's output step. The gated kinds treat outputs 2i and 2i + 1 as an MLP's gate and up projections, and write
// activation(gate) * up in bf16. Their output is therefore half as wide.
enum class Epilogue : uint8_t { kBf16, kFloat, kGatedGelu, kGatedSilu };

// The type that the tensor cores multiply in. On GeForce cards, fp16 with fp16 accumulation runs twice as fast as bf16,
// and int8 four times as fast. See int8_rows.h and int8_per_token.h for the two ways to round to int8.
enum class Arithmetic : uint8_t { kBf16, kFp16, kInt8, kInt8PerToken };

// If gate and up have different formats, they run as two matmuls (see split_by_part()). This tells the second matmul
// which of the two projections the first has left in `out`, in bf16.
enum class OutHolds : uint8_t { kNothing, kGate, kUp };

// A matmul of up to this many rows (tokens) is limited by reading its weights, and gets kernels tuned for that.
inline constexpr int kMaxShortRows = 64;

// Split-K partial sums: a matmul's result is the sum of `count` tensors of its shape, `stride` elements apart. The next
// kernel adds them as it loads them, so the matmul's thread blocks need not wait for each other.
struct PartialSums {
  static constexpr int kMost = 8;
  static constexpr int kMostRows = 128;  // a matmul with more rows always writes finished sums

  int count = 1;
  int64_t stride = 0;
};

// A matmul (GEMM): out = x * transpose(weights), with the weights dequantized on the fly and the totals kept in fp32.
struct LinearArgs {
  void* out = nullptr;
  int64_t out_stride = 0;
  const Bf16* x = nullptr;
  int64_t x_stride = 0;
  int rows = 0;
  Matrix weights;
  Epilogue epilogue = Epilogue::kBf16;
  bool row_invariant = false;                 // batch invariance: a row's result does not depend on other rows
  Arithmetic arithmetic = Arithmetic::kBf16;  // applies to int4 and ggml weights; other formats use bf16
  // If positive, the matmul may write split-K partial sums this many elements apart in `out`, which must have room for
  // PartialSums::kMost of them. linear() returns how many it wrote.
  int64_t partial_sum_stride = 0;
  // Whether this matmul may be fused into one kernel with the matmuls and norms queued just before and after it. Fusing
  // does not change the results.
  bool may_fuse = false;
  OutHolds out_holds = OutHolds::kNothing;  // set by split_by_part()

  // The arithmetic that this call really uses, which may differ from the requested one. For example, kInt8PerToken is
  // less accurate than kInt8 and faster only in large prefill matmuls, so other matmuls use kInt8 in its place.
  [[nodiscard]] Arithmetic effective_arithmetic() const {
    if (weights.part_count > 0) return arithmetic;  // a matrix of mixed formats: decided later, for each part
    const bool is_ggml = weights.format.codec == Codec::kGgml;
    if (is_ggml ? arithmetic == Arithmetic::kFp16 : weights.format.codec != Codec::kInt4) return Arithmetic::kBf16;
    if (arithmetic == Arithmetic::kBf16 || arithmetic == Arithmetic::kFp16) return arithmetic;
    if (weights.ordered_inputs > 0) return Arithmetic::kBf16;
    return row_invariant || rows <= kMaxShortRows ? Arithmetic::kInt8 : arithmetic;
  }

  // Whether this matmul may write split-K partial sums instead of the finished result. A gated epilogue needs the
  // finished result. Prefill, where `row_invariant` is false, has outputs too large to store once for each split.
  [[nodiscard]] bool may_leave_partial_sums() const {
    return partial_sum_stride > 0 && row_invariant && epilogue == Epilogue::kBf16 && rows <= PartialSums::kMostRows;
  }
};

// The fused residual add and RMSNorms that follow an attention or MLP block, whose output is `branch`:
// residual = (residual + branch_norm(branch)) * scale;  normed = next_norm(residual)
struct AddNormArgs {
  Bf16* normed = nullptr;  // [rows][width], like `residual` and `branch`
  float* residual = nullptr;
  const Bf16* branch = nullptr;
  int rows = 0;
  int width = 0;
  bool starts_stream = false;          // ignore the old contents of `residual`; set at the first layer
  const float* branch_norm = nullptr;  // RMSNorm weights; null skips that norm
  float scale = 1;
  const float* next_norm = nullptr;
  float epsilon = 0;
  Bf16* tap = nullptr;  // optional: a copy of the new residual, for a drafter
  int64_t tap_stride = 0;
  PartialSums partial_sums;  // `branch` may arrive as split-K partial sums
};

inline constexpr int kRopeAxes = 3;

// Multimodal RoPE (M-RoPE), as in Qwen3.5: an image's tokens are numbered by their row and column, so they and all
// later tokens have RoPE positions that differ from their places in the KV cache. Both pointers may be null.
struct RopePositions {
  const int32_t* offsets = nullptr;  // for each sequence: added to its rows' positions
  // If given, [p][kRopeAxes]: a table of tokens' time, height and width positions. A row's position p, with its offset
  // added, is then an index into this table, and frequency i rotates by the position axes[p][i % kRopeAxes].
  const int32_t* axes = nullptr;
};

// Applies RMSNorm and RoPE to each head in one pass. Queries are updated in place; keys and values go to the KV cache.
struct RopeArgs {
  Bf16* q = nullptr;  // [row][head][head_dim], like k and v
  const Bf16* k = nullptr;
  const Bf16* v = nullptr;
  int64_t row_stride = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;               // 64, 128, 256 or 512
  const float* q_norm = nullptr;  // q_norm and k_norm are both given or both null
  const float* k_norm = nullptr;
  bool normalise_values = false;
  float epsilon = 0;
  const float* frequencies = nullptr;  // [head_dim / 2]
  float magnitude = 1;                 // scales the pairs of dimensions that RoPE rotates (frequency not 0)
  // With `cache.compact_keys`, attention reads the key dimensions that RoPE does not rotate from the value, which lacks
  // the `k_norm` weights. So this operation multiplies those dimensions of the query by `k_norm`, which gives the same
  // Q.K.
  PagedCache cache;
  Sequences sequences;
  // For draft trees: each row's bit mask of its ancestors, as in AttentionArgs. A row's depth in the tree gives its
  // RoPE position, while its index in the sequence gives its place in the KV cache.
  const uint32_t* ancestors = nullptr;
  PartialSums partial_sums;  // q, k and v may arrive as split-K partial sums
  RopePositions positions;

  // The RoPE position of a sequence's index-th row. If `positions.axes` is given, the result is instead the row's index
  // into that table.
  [[nodiscard]] AMPFLASH_HOST_DEVICE int position(int sequence, const SequenceExtent& extent, int index) const {
    const int depth = ancestors == nullptr ? index : count_bits(ancestors[extent.first_row + index]) - 1;
    return extent.prefix() + depth + (positions.offsets == nullptr ? 0 : positions.offsets[sequence]);
  }
};

// How many pairs of dimensions RoPE rotates in a layer with PagedCache::compact_keys. Only those are cached as keys.
inline constexpr int kCompactKeyPairs = kCompactKeyDims / 2;

// The KV cache page that holds one position of a sequence, and that position's index within the page.
struct CachedToken {
  AMPFLASH_HOST_DEVICE CachedToken(const PageTable& table, int sequence, int position)
      : page(table.pages[sequence * table.stride + (position / table.page_tokens & table.index_mask)]),
        token(position % table.page_tokens) {}

  // The element offset of this token's `head` in a PagedTensor or in PagedScales.
  template <typename Paged>
  [[nodiscard]] AMPFLASH_HOST_DEVICE int64_t offset(const Paged& paged, int head) const {
    return page * paged.page_stride + token * paged.token_stride + head * paged.head_stride;
  }

  int64_t page;
  int64_t token;
};

// An all-reduce for ranks that share one address space: every buffer in `parts` is replaced by the sum of them all.
struct SumPartsArgs {
  std::array<Bf16*, kMaxRanks> parts{};
  int part_count = 0;
  int64_t size = 0;  // elements in each part; must be even
};

}  // namespace ampflash
