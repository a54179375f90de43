#include "autotune/attention_work.h"

#include <algorithm>

namespace ampflash {

AttentionWork attention_work(const Decoder& decoder, const CacheLayout& layout, int ranks) {
  AttentionWork work;
  for (const Layer& layer : decoder.layers()) {
    if (!layer.has_attention()) continue;
    const LayerSpec& spec = layer.attention().spec();
    const auto bytes = static_cast<double>(layout.layer(layer.attention().cached_layer()).token_bytes());
    if (spec.cache_kind() == CacheKind::kFull) {
      work.global_bytes += bytes;
      work.global_multiplications += 2.0 * spec.heads * spec.head_dim / ranks;
    } else {
      work.window_bytes += bytes;
      work.window = std::max(work.window, spec.window);
    }
  }
  return work;
}

}  // namespace ampflash
