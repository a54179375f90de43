#include "kernels/attention.h"

#include <bit>
#include <string>

#include "core/errors.h"
#include "kernels/cache_codes.h"

namespace ampflash {

void check_int4_cache(const PagedCache& cache, int head_dim) {
  if (cache.codec != CacheCodec::kInt4) return;
  if (head_dim < kInt4WordDims || head_dim > kMaxHeadDim || !std::has_single_bit(static_cast<unsigned>(head_dim))) {
    throw InvalidRequest(concat("a 4-bit cache needs a head size of 64, 128, 256 or 512, not ", head_dim));
  }
  if (!cache.k_scales.per_token() || !cache.v_scales.per_token()) {
    throw InvalidRequest("a 4-bit cache needs scales for each token");
  }
}

void check_supported(const AttentionArgs& args) {
  std::string reasons;
  const auto require = [&reasons](bool holds, const auto&... reason) {
    if (!holds) reasons += concat("\n- ", reason...);
  };
  const PagedCache& cache = args.cache;
  require(args.head_dim > 0 && args.head_dim <= kMaxHeadDim && args.head_dim % 8 == 0, "the head size is ",
          args.head_dim, "; it must be a multiple of 8, up to ", kMaxHeadDim);
  require(args.kv_heads > 0 && args.heads > 0 && args.heads % args.kv_heads == 0, args.heads,
          " query heads cannot be shared evenly among ", args.kv_heads, " key heads");
  require(cache.table.page_tokens > 0 && cache.table.page_tokens % 16 == 0, "a page holds ", cache.table.page_tokens,
          " tokens; it must hold a multiple of 16");
  require(!cache.compact_keys || args.head_dim == kMaxHeadDim, "compact keys need a head size of ", kMaxHeadDim,
          ", not ", args.head_dim);
  require(!is_scaled(cache.codec) || (cache.k_scales.data != nullptr && cache.v_scales.data != nullptr),
          "a quantized cache needs scales for its keys and its values");
  require(args.scale > 0, "the softmax scale is ", args.scale, "; it must be positive");
  require(args.soft_cap >= 0, "the soft cap is ", args.soft_cap, "; it must be positive, or 0 for none");
  require(args.window_left >= -1 && args.window_right >= -1, "the window is (", args.window_left, ", ",
          args.window_right, "); each side must be at least 0, or -1 for no bound");
  require(!args.shortcuts.int8_scores || has_integer_codes(cache.codec), "int8 scores need an int8 or int4 cache");
  if (!reasons.empty()) throw InvalidRequest("attention cannot serve this call:" + reasons);
  check_int4_cache(cache, args.head_dim);
}

}  // namespace ampflash
