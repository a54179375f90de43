// Tensor parallelism: each rank takes some of a layer's heads, and a slice of its feed-forward width.
#pragma once

#include <span>
#include <vector>

#include "backend/ranks.h"
#include "cache/layout.h"
#include "models/spec.h"
#include "weights/matrix_recipe.h"

namespace ampflash {

// Throws unless the kernels can run the decoder on this many ranks. For a drafter, `target` is the model whose KV cache
// its layers may read.
void check_decoder(const DecoderSpec& spec, const std::string& source, int ranks, const DecoderSpec* target = nullptr);

// This rank's equal share of `size` heads or channels. Throws if the ranks cannot have equal shares.
Range share_of(int size, Shard shard);

// The most values per token in any of the decoder's all-reduces.
int all_reduced_width(const DecoderSpec& spec);

struct HeadShare {
  HeadShare(const LayerSpec& layer, Shard shard);

  Range heads;
  Range kv_heads;  // with fewer KV heads than ranks, neighbouring ranks hold the same head
};

inline DeltaNetShape delta_net_share(const DeltaNetLayerSpec& layer, int ranks) {
  return {layer.key_heads / ranks, layer.value_heads / ranks};
}

// The shape of one rank's KV cache, for each layer that has keys of its own. Layers whose indices are in `unquantized`
// are cached in 16 bits, whatever `codec` is.
std::vector<CachedLayer> cached_layers(const DecoderSpec& spec, int ranks, CacheCodec codec,
                                       std::span<const int> unquantized = {});

}  // namespace ampflash
