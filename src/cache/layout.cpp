#include "cache/layout.h"

#include <algorithm>
#include <bit>

#include "core/numbers.h"

namespace ampflash {
namespace {

constexpr int kSmallestPage = 32;
constexpr int kPageMultiple = 16;

}  // namespace

int CacheGroup::first_page(int position) const {
  return window == 0 ? 0 : std::max(0, position - (window - 1)) / page_tokens;
}

int CacheGroup::peak_pages(int length, int step_rows) const {
  const int all = ceil_div(length, page_tokens);
  return window == 0 ? all : std::min(all, ceil_div(window - 1 + step_rows - 1, page_tokens) + 1);
}

CacheLayout::CacheLayout(std::vector<CachedLayer> layers, int max_length, int max_step_rows)
    : layers_(std::move(layers)) {
  for (const CachedLayer& layer : layers_) {
    auto group = std::ranges::find(groups_, layer.window, &CacheGroup::window);
    if (group == groups_.end()) group = groups_.insert(group, {.window = layer.window});
    places_.push_back({static_cast<int>(group - groups_.begin()), group->token_bytes});
    group->token_bytes += layer.token_bytes();
    block_bytes_ = std::max(block_bytes_, kSmallestPage * group->token_bytes);
  }
  int table_offset = 0;
  for (CacheGroup& group : groups_) {
    group.page_tokens = static_cast<int>(block_bytes_ / group.token_bytes / kPageMultiple * kPageMultiple);
    group.table_offset = table_offset;
    group.table_size = static_cast<int>(std::bit_ceil<unsigned>(group.peak_pages(max_length, max_step_rows)));
    table_offset += group.table_size;
  }
}

int64_t CacheLayout::peak_blocks(int length, int step_rows) const {
  int64_t blocks = 0;
  for (const CacheGroup& group : groups_) blocks += group.peak_pages(length, step_rows);
  return blocks;
}

PagedCache CacheLayout::view(int layer, std::byte* blocks, const int32_t* tables) const {
  const CachedLayer& shape = layers_[layer];
  const CacheGroup& group = groups_[places_[layer].group];
  const int64_t tokens = group.page_tokens;
  const int64_t element = element_bytes(shape.codec);
  // A layer's part of a page: keys, values, then any scales of each, all as [head][token].
  std::byte* keys = blocks + places_[layer].token_bytes_before * tokens;
  std::byte* values = keys + tokens * shape.kv_heads * shape.key_dims() * element;
  PagedCache cache{.k = {keys, block_bytes_ / element, shape.key_dims(), tokens * shape.key_dims()},
                   .v = {values, block_bytes_ / element, shape.head_dim, tokens * shape.head_dim},
                   .table = {tables + group.table_offset, table_size(), group.page_tokens, group.table_size - 1},
                   .compact_keys = shape.compact_keys,
                   .codec = shape.codec};
  if (shape.codec != CacheCodec::kHalf) {
    auto* scales = reinterpret_cast<float*>(values + tokens * shape.kv_heads * shape.head_dim);
    cache.k_scales = {scales, block_bytes_ / 4, 1, tokens};
    cache.v_scales = {scales + tokens * shape.kv_heads, block_bytes_ / 4, 1, tokens};
  }
  return cache;
}

}  // namespace ampflash
