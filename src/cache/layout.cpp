#include "cache/layout.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>
#include <ranges>
#include <utility>

#include "core/numbers.h"

namespace ampflash {
namespace {

constexpr int kSmallestPage = 32;
constexpr int kPageMultiple = 16;
constexpr int64_t kStateAlignment = 128;
// A recurrent state is a matrix S and a log of recent tokens. Every round replays the logged tokens that S does not
// include yet, but writes S back only if more than this many of them are confirmed. A write costs about as much as
// replaying ten tokens. With one token a round and a write every k rounds, a round thus costs about 10 / k + k / 2
// replays, which is lowest near k = 4.
constexpr int kMostDeferredTokens = 3;

// Returns the block size `bytes`, enlarged by up to 2% if that wastes less memory. A page holds a multiple of
// kPageMultiple tokens, so a page of the global layers may otherwise leave the end of its block unused.
int64_t fitted_block_bytes(int64_t bytes, const CacheGroup& global) {
  const int64_t step = kPageMultiple * global.token_bytes;
  const int64_t growth = round_up(bytes, step) - bytes;
  // Growing saves the unused `bytes % step` in each block of the global layers, and wastes `growth` in each block of
  // the sliding layers. A long sequence has about four global blocks for each sliding one.
  return growth < 4 * (bytes % step) && growth <= bytes / 50 ? bytes + growth : bytes;
}

}  // namespace

int CacheGroup::visible_tokens(int length) const {
  switch (kind) {
    case CacheKind::kFull:
      break;
    case CacheKind::kWindow:
      return std::min(length, window);
  }
  return length;
}

int CacheGroup::page_limit(int step_rows) const {
  switch (kind) {
    case CacheKind::kFull:
      break;
    case CacheKind::kWindow:
      return ceil_div(window - 1 + step_rows - 1, page_tokens) + 1;
  }
  return std::numeric_limits<int>::max();
}

int CacheGroup::first_page(int position) const { return (position + 1 - visible_tokens(position + 1)) / page_tokens; }

int CacheGroup::peak_pages(int length, int step_rows) const {
  return std::min(ceil_div(length, page_tokens), page_limit(step_rows));
}

CacheLayout::CacheLayout(std::vector<CachedLayer> layers, int max_length, int max_step_rows, int lookahead)
    : layers_(std::move(layers)) {
  int recurrent_layers = 0;
  for (const CachedLayer& layer : layers_) {
    if (layer.is_recurrent()) {
      parts_.push_back({.states_before = recurrent_layers++});
      continue;
    }
    auto group = std::ranges::find(groups_, layer.window, &CacheGroup::window);
    if (group == groups_.end()) group = groups_.insert(group, {cache_kind_of(layer.window), layer.window});
    parts_.push_back({static_cast<int>(group - groups_.begin()), group->token_bytes});
    group->token_bytes += layer.token_bytes();
    block_bytes_ = std::max(block_bytes_, kSmallestPage * group->token_bytes);
  }
  if (recurrent_layers > 0) {
    plan_state(recurrent_layers, lookahead);
  } else if (const auto full = std::ranges::find(groups_, CacheKind::kFull, &CacheGroup::kind); full != groups_.end()) {
    block_bytes_ = fitted_block_bytes(block_bytes_, *full);
  }
  int table_offset = 0;
  for (CacheGroup& group : groups_) {
    group.page_tokens = static_cast<int>(block_bytes_ / group.token_bytes / kPageMultiple * kPageMultiple);
    group.table_offset = table_offset;
    group.table_size = static_cast<int>(std::bit_ceil<unsigned>(group.peak_pages(max_length, max_step_rows)));
    table_offset += group.table_size;
    plan_scratch(group, max_step_rows);
  }
  state_.table_offset = table_offset;
}

void CacheLayout::plan_state(int layers, int lookahead) {
  static_assert(kDeltaHistory + 3 * kMaxTreeRows <= kMaxLoggedTokens);
  // `pending` is the log's room for tokens that the matrix S does not include yet. A round logs up to `lookahead`.
  // - Round n needs the tokens of three rounds: n - 2, which it adds to S; n - 1, which the host may not have confirmed
  //   yet; and its own. That is 3 * lookahead.
  // - The first round needs the prompt's last kStateTail tokens and its own. Their sum is at most twice the larger of
  //   kStateTail and `lookahead`, so one of the two terms covers it.
  const int pending = std::max(3 * lookahead, 2 * kStateTail);
  // The convolution also reads the last kDeltaHistory tokens that S already includes.
  state_.log_tokens = kDeltaHistory + pending;
  state_.most_deferred = std::min(kMostDeferredTokens, pending - 3 * lookahead);
  for (const CachedLayer& layer : layers_) {
    const int64_t bytes = layer.matrix_bytes + state_.log_tokens * layer.log_entry_bytes;
    state_.layer_stride = std::max(state_.layer_stride, round_up(bytes, kStateAlignment));
    state_.matrix_bytes += layer.matrix_bytes;
  }

  // `block_for` is the size of a block that holds `count` layers' states. It is rounded up so that a page of the global
  // layers fills a block exactly, since a long sequence has hundreds of those pages.
  const auto global = std::ranges::find(groups_, CacheKind::kFull, &CacheGroup::kind);
  const int64_t step = global != groups_.end() ? kPageMultiple * global->token_bytes : kStateAlignment;
  const auto block_for = [&](int count) { return round_up(std::max(block_bytes_, count * state_.layer_stride), step); };
  // Choose the count that takes the least memory for a short sequence: the state's blocks, plus one for each group.
  const auto short_sequence_bytes = [&](int count) {
    return (ceil_div(layers, count) + std::ssize(groups_)) * block_for(count);
  };
  state_.layers_per_block = std::ranges::min(std::views::iota(1, layers + 1), {}, short_sequence_bytes);
  state_.blocks = ceil_div(layers, state_.layers_per_block);
  block_bytes_ = block_for(state_.layers_per_block);
}

void CacheLayout::plan_scratch(CacheGroup& group, int max_step_rows) {
  const int pages = group.kind == CacheKind::kWindow ? (max_step_rows - (group.window - 1)) / group.page_tokens : 0;
  if (pages > 0) {
    for (const CachedLayer& layer : layers_) {
      if (layer.window == group.window)
        group.scratch_stride = std::max(group.scratch_stride, layer.token_bytes() * group.page_tokens);
    }
    const auto blocks = static_cast<int>(1 + ceil_div((pages - 1) * group.scratch_stride, block_bytes_));
    scratch_blocks_ = std::max(scratch_blocks_, blocks);
  }
  group.table_unit = std::gcd(block_bytes_, group.scratch_stride);
}

int64_t CacheLayout::peak_blocks(int length, int step_rows) const {
  int64_t blocks = state_.blocks;
  for (const CacheGroup& group : groups_) blocks += group.peak_pages(length, step_rows);
  return blocks;
}

PagedCache CacheLayout::view(int layer, std::byte* blocks, const int32_t* tables) const {
  const CachedLayer& shape = layers_[layer];
  const CacheGroup& group = groups_[parts_[layer].group];
  const int64_t tokens = group.page_tokens;
  // A layer's part of a page holds its keys, then its values, then their scales if the cache is quantized. Each of
  // these is ordered by KV head, then by token.
  std::byte* next = blocks + parts_[layer].token_bytes_before * tokens;
  const auto take = [&](int64_t head_bytes) {
    return std::exchange(next, next + shape.kv_heads * tokens * head_bytes);
  };
  const auto take_codes = [&](int dims) {
    const int element = element_bytes(shape.codec);
    const int bytes = head_bytes(shape.codec, dims);
    return PagedTensor{take(bytes), group.table_unit / element, bytes / element, tokens * bytes / element};
  };
  const auto take_scales = [&](int dims) {
    const int64_t words = scale_words(shape.codec, dims);
    return PagedScales{reinterpret_cast<float*>(take(4 * words)), group.table_unit / 4, words, tokens * words};
  };
  PagedCache cache{.k = take_codes(shape.key_dims()),
                   .v = take_codes(shape.head_dim),
                   .table = {tables + group.table_offset, table_size(), group.page_tokens, group.table_size - 1},
                   .compact_keys = shape.compact_keys,
                   .codec = shape.codec};
  if (is_scaled(shape.codec)) {
    cache.k_scales = take_scales(shape.key_dims());
    cache.v_scales = take_scales(shape.head_dim);
  }
  return cache;
}

RecurrentCache CacheLayout::state_view(int layer, std::byte* blocks, const int32_t* tables) const {
  const int index = parts_[layer].states_before;
  return {blocks + index % state_.layers_per_block * state_.layer_stride,
          block_bytes_,
          {tables + state_.table_offset + index / state_.layers_per_block, table_size(), state_.log_tokens, 0}};
}

}  // namespace ampflash
