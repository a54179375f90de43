// The arguments of paged attention, shared by the CPU and CUDA back ends.
#pragma once

#include <cstdint>

namespace ampflash {

inline constexpr int kMaxHeadDim = 512;
inline constexpr int kCompactKeyDims = 128;
inline constexpr int kMaxTreeRows = 32;
inline constexpr int kInt4WordDims = 64;  // in a 4-bit cache, this many dimensions share a 32-bit word of scales

enum class HalfType : uint8_t { kBf16, kFp16 };

// How the KV cache stores a number: in the queries' 16-bit type, or as a code times a scale. fp8 is e4m3, and
// cache_codes.h describes int4.
enum class CacheCodec : uint8_t { kHalf, kInt8, kFp8, kInt4 };

// The keys or the values of a paged KV cache. A head's dimensions are contiguous. Strides count elements: 16-bit
// numbers, or bytes in a quantized cache. With int4, a byte holds two dimensions.
struct PagedTensor {
  void* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

// The scales of a quantized cache, normally one for each token and head. A stride of zero shares a scale along that
// axis; with all strides zero, the whole tensor has one scale. With int4, each token and head has several
// consecutive 32-bit words here (see scale_words()), which are bit fields and not floats.
struct PagedScales {
  float* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  // Whether each token has its own scale, which is computed when the token is written to the cache. Otherwise the
  // scales are constants that the caller supplies.
  [[nodiscard]] constexpr bool per_token() const { return token_stride != 0; }
};

// Position p of sequence s is token p % page_tokens of page pages[s * stride + (p / page_tokens & index_mask)].
struct PageTable {
  const int32_t* pages = nullptr;
  int64_t stride = 0;
  int page_tokens = 0;  // a multiple of 16, not always a power of two
  int index_mask = -1;  // 2^n - 1 makes the table a ring buffer, for sliding-window layers
};

struct PagedCache {
  PagedTensor k;
  PagedTensor v;
  PageTable table;
  // Saves memory in Gemma's global layers (head size 512), where a key equals its value except in the dimensions that
  // RoPE rotates. `k` then holds only those dimensions (0-63 and 256-319), and the rest of the key is read from `v`.
  bool compact_keys = false;
  CacheCodec codec = CacheCodec::kHalf;
  PagedScales k_scales;
  PagedScales v_scales;
};

// A ragged batch of query rows. Sequence s owns rows row_starts[s] to row_starts[s + 1] - 1. It has lengths[s] tokens,
// counting both its cached tokens and these rows, which come last. Both arrays are in device memory, and may change
// between replays of a CUDA graph.
struct Sequences {
  const int32_t* row_starts = nullptr;
  const int32_t* lengths = nullptr;
  int count = 0;
  int total_rows = 0;
  int max_rows = 0;    // the most rows that any one sequence has
  int max_length = 0;  // an upper bound on `lengths`, or 0 if unknown; lets attention launch fewer idle blocks
};

// Bidirectional attention within an image: a row of the image also sees keys `first` to `last`, inclusive. Text rows
// have last = -1.
struct KeySpan {
  int32_t first = -1;
  int32_t last = -1;
};

enum class SpanRule : uint8_t {
  kInsideWindow,  // as in Gemma-4: a row sees only the part of its span that is not behind the sliding window
  kBeyondWindow,  // as in Gemma 3: a row sees its whole span, even behind the sliding window
  kOnly,          // a row sees its span and nothing else
};

// Faster, lower-precision arithmetic. It is meant for GeForce cards, where tensor core throughput limits Gemma's global
// attention layers. Only the GPU kernels for head sizes above 256 use these options.
struct AttentionShortcuts {
  // Sums the softmax-weighted values in fp16 within each tile of 32 keys. Needs |values| < 2,047, so that a sum of 32
  // stays below fp16's maximum of 65,504.
  bool fp16_value_sums = false;
  bool int8_scores = false;  // computes Q.K in int8 by quantizing the queries; needs an int8 or int4 cache
};

struct AttentionArgs {
  const void* q = nullptr;  // [row][head][head_dim]
  void* out = nullptr;
  int64_t q_row_stride = 0;
  int64_t q_head_stride = 0;
  int64_t out_row_stride = 0;
  int64_t out_head_stride = 0;
  PagedCache cache;
  Sequences sequences;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  float scale = 1;
  // The row at position p sees keys p - window_left to p + window_right. A value of -1 means no limit on that side, so
  // (-1, 0) is causal attention.
  int window_left = -1;
  int window_right = 0;
  // Batch invariance: a row's output is the same, bit for bit, whichever other rows and sequences are in the batch.
  bool row_invariant = false;
  HalfType type = HalfType::kBf16;
  float soft_cap = 0;              // a scaled score x becomes soft_cap * tanh(x / soft_cap); 0 for none
  const KeySpan* spans = nullptr;  // for each row, the keys of the image that it belongs to
  SpanRule span_rule = SpanRule::kInsideWindow;
  // The mask for verifying a tree of draft tokens, one word for each row. Bit j is set if the row attends to its
  // sequence's j-th row, which is itself or an ancestor. Ancestors must come first. A row's position is the number of
  // cached tokens plus its depth in the tree. Sequences of more than kMaxTreeRows rows ignore this mask.
  const uint32_t* ancestors = nullptr;
  // Output, [row][head]: the natural logarithm of the softmax's denominator. A row that sees no key gets -infinity
  // here and zeros in `out`.
  float* log_sum_exp = nullptr;
  AttentionShortcuts shortcuts;
  int key_splits = 0;  // how many thread blocks divide a row's keys (flash-decoding); 0 chooses automatically
};

// Copies new keys and values into their slots of the KV cache, quantizing them if the cache is quantized.
struct CacheWriteArgs {
  // [row][kv_head][head_dim]. With `cache.compact_keys`, each head has only the kCompactKeyDims that RoPE rotates.
  const void* k = nullptr;
  const void* v = nullptr;
  int64_t k_row_stride = 0;
  int64_t k_head_stride = 0;
  int64_t v_row_stride = 0;
  int64_t v_head_stride = 0;
  // Where each row is stored: page * page_tokens + its index in the page. A negative value skips the row.
  const int64_t* slots = nullptr;
  PagedCache cache;  // only `page_tokens` is read from `cache.table`
  int rows = 0;
  int kv_heads = 0;
  int head_dim = 0;
  HalfType type = HalfType::kBf16;
};

// Whether the cache holds quantized codes with scales beside them.
constexpr bool is_scaled(CacheCodec codec) {
  switch (codec) {
    case CacheCodec::kHalf:
      return false;
    case CacheCodec::kInt8:
    case CacheCodec::kFp8:
    case CacheCodec::kInt4:
      break;
  }
  return true;
}

constexpr int element_bytes(CacheCodec codec) {
  switch (codec) {
    case CacheCodec::kHalf:
      return 2;
    case CacheCodec::kInt8:
    case CacheCodec::kFp8:
    case CacheCodec::kInt4:
      break;
  }
  return 1;
}

// The bytes that `dims` dimensions take, without their scales.
constexpr int head_bytes(CacheCodec codec, int dims) {
  return codec == CacheCodec::kInt4 ? dims / 2 : dims * element_bytes(codec);
}

// How many 32-bit words of scales are stored for one token and one head of `dims` dimensions.
constexpr int scale_words(CacheCodec codec, int dims) {
  if (codec == CacheCodec::kInt4) return dims / kInt4WordDims;
  return is_scaled(codec) ? 1 : 0;
}

// True for an int8 cache, and for an int4 cache, whose values are expanded to int8 when they are read.
constexpr bool has_integer_codes(CacheCodec codec) { return codec == CacheCodec::kInt8 || codec == CacheCodec::kInt4; }

// The largest finite magnitude of a quantized cache's codes. Meaningless for a 16-bit cache.
constexpr float largest_code(CacheCodec codec) {
  switch (codec) {
    case CacheCodec::kInt8:
      return 127;
    case CacheCodec::kInt4:
      return 120;  // a 4-bit value of -8 times a multiplier of -15: see cache_codes.h
    case CacheCodec::kFp8:
    case CacheCodec::kHalf:
      break;
  }
  return 448;
}

// Checks the limits that all back ends share. Throws InvalidRequest with the reasons if `args` breaks any.
void check_supported(const AttentionArgs& args);

}  // namespace ampflash
