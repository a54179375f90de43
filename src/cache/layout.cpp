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
// Writing a recurrent state's matrix S costs about as much as replaying ten tokens from its log. So rounds leave S as
// it is until more than this many confirmed tokens are waiting to be added to it.
constexpr int kMostDeferredTokens = 3;

// A page holds a multiple of kPageMultiple tokens, so the global layers may leave the end of each block unused. Returns
// the block size `bytes`, enlarged by up to 2% if the global layers then fill it exactly. The added bytes are wasted in
// the sliding layers' blocks, but a long sequence has only about a quarter as many of those. So the size grows only if
// the growth is less than four times the unused bytes of a global block.
int64_t fitted_block_bytes(int64_t bytes, const CacheGroup& global) {
  const int64_t step = kPageMultiple * global.token_bytes;
  const int64_t growth = round_up(bytes, step) - bytes;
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
  // The log holds the tokens that the matrix S does not include yet. Round n may be queued before the host has read
  // round n - 1, so S advances at most to the end of round n - 2, starting from the end of round n - 3. The log must
  // therefore hold three rounds. After prefill, it must hold the prompt's last kStateTail tokens and the first round.
  static_assert(kDeltaHistory + 3 * kMaxTreeRows <= kMaxLoggedTokens);
  const int pending = std::max(3 * lookahead, 2 * kStateTail);
  state_.log_tokens = kDeltaHistory + pending;
  state_.most_deferred = std::min(kMostDeferredTokens, pending - 3 * lookahead);
  for (const CachedLayer& layer : layers_) {
    const int64_t bytes = layer.matrix_bytes + state_.log_tokens * layer.log_entry_bytes;
    state_.layer_stride = std::max(state_.layer_stride, round_up(bytes, kStateAlignment));
    state_.matrix_bytes += layer.matrix_bytes;
  }

  // Choose how many layers' states share a block. The block size is rounded up so that a page of the global layers
  // fills it exactly, since a long sequence has hundreds of those pages. The best count is the one that needs the
  // fewest bytes for a short sequence, which has its state and one page of each group.
  const auto global = std::ranges::find(groups_, CacheKind::kFull, &CacheGroup::kind);
  const int64_t step = global != groups_.end() ? kPageMultiple * global->token_bytes : kStateAlignment;
  const auto block_for = [&](int count) { return round_up(std::max(block_bytes_, count * state_.layer_stride), step); };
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
