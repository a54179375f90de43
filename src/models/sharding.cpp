#include "models/sharding.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <span>

#include "core/errors.h"

namespace ampflash {
namespace {

bool rope_covers_only_compact_pairs(const LayerSpec& layer) {
  return layer.head_dim == kMaxHeadDim && layer.rope_magnitude == 1 &&
         std::ssize(layer.rope_frequencies) == layer.head_dim / 2 &&
         std::ranges::all_of(std::span(layer.rope_frequencies).subspan(kCompactKeyPairs),
                             [](float frequency) { return frequency == 0; });
}

// Where keys and values come from one projection, a key equals its value times the K-norm weights, except in the
// dimensions that RoPE rotates. The cache then stores only the rotated dimensions of the key ("compact keys").
bool has_compact_keys(const DecoderSpec& spec, const LayerSpec& layer) {
  return spec.traits().normalises_values && layer.values_from_keys && rope_covers_only_compact_pairs(layer);
}

// Whether `layer` can attend to the keys and values of lender.layers[layer.keys_from]. Only the first `owners` layers
// of `lender` run before `layer`, so `keys_from` must be below `owners`.
bool can_borrow(const LayerSpec& layer, const DecoderSpec& lender, int64_t owners) {
  if (layer.keys_from >= owners || !lender.traits().shares_keys || lender.attention_layer(layer.keys_from) == nullptr)
    return false;
  const LayerSpec& owner = *lender.attention_layer(layer.keys_from);
  return !owner.borrows_keys() && owner.kv_heads == layer.kv_heads && owner.head_dim == layer.head_dim &&
         owner.window == layer.window && (!has_compact_keys(lender, owner) || rope_covers_only_compact_pairs(layer));
}

void check_layer(const LayerSpec& layer, const std::string& source, int ranks) {
  if (layer.head_dim < 64 || layer.head_dim > kMaxHeadDim || !std::has_single_bit<unsigned>(layer.head_dim)) {
    throw Error(concat(source, " has heads of size ", layer.head_dim, "; only 64, 128, 256 and 512 are supported"));
  }
  if (layer.kv_heads < 1 || layer.heads < layer.kv_heads || layer.heads % layer.kv_heads != 0 || layer.window < 0 ||
      (layer.values_from_keys && std::ssize(layer.rope_frequencies) != layer.head_dim / 2)) {
    throw Error(concat(source, " has ", layer.heads, " query heads over ", layer.kv_heads, " KV heads and a window of ",
                       layer.window, ", which is no valid layer; check its config.json"));
  }
  if (const int64_t rotated = 2 * std::ssize(layer.rope_frequencies);
      rotated > layer.head_dim || rotated % 16 != 0 || rotated == 0) {
    throw Error(concat(source, " applies RoPE to ", rotated, " of a head's ", layer.head_dim,
                       " dimensions; only multiples of 16 are supported"));
  }
  if (layer.heads % ranks != 0 || (layer.kv_heads % ranks != 0 && ranks % layer.kv_heads != 0)) {
    throw Error(concat(source, " has ", layer.heads, " query heads and ", layer.kv_heads, " KV heads, which ", ranks,
                       " ranks cannot share; choose a --tensor-parallel-size that divides them"));
  }
}

void check_layer(const DeltaNetLayerSpec& layer, const std::string& source, int ranks) {
  const std::string heads = concat(source, " has ", layer.value_heads, " value heads over ", layer.key_heads,
                                   " key heads in its linear attention, which ");
  if (layer.key_heads < 1 || layer.value_heads < layer.key_heads || layer.value_heads % layer.key_heads != 0)
    throw Error(heads + "is no valid layer; check its config.json");
  if (layer.key_heads % ranks != 0)
    throw Error(concat(heads, ranks, " ranks cannot share; choose a --tensor-parallel-size that divides them"));
}

}  // namespace

void check_decoder(const DecoderSpec& spec, const std::string& source, int ranks, const DecoderSpec* target) {
  if (spec.layers.empty()) throw Error(concat(source, " has no layers; check its config.json"));
  if (spec.hidden_size < 8 || spec.hidden_size > kMaxHiddenSize || spec.hidden_size % 8 != 0) {
    throw Error(concat(source, " has a hidden size of ", spec.hidden_size, "; only multiples of 8 up to ",
                       kMaxHiddenSize, " are supported"));
  }
  if (spec.layer_input_size > 0 && spec.traits().names.layer_input_gate == nullptr) {
    throw Error(concat(source, " has per-layer inputs, which its family does not have; check its config.json"));
  }
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    std::visit([&](const auto& layer) { check_layer(layer, source, ranks); }, spec.layers[index]);
    if (spec.attention_layer(index) == nullptr) continue;
    const LayerSpec& layer = *spec.attention_layer(index);
    if (!layer.borrows_keys()) continue;
    if (target != nullptr ? can_borrow(layer, *target, std::ssize(target->layers)) : can_borrow(layer, spec, index))
      continue;
    throw Error(concat(source, ": layer ", index, " reads the keys of the target's layer ", layer.keys_from,
                       ", whose heads, window or RoPE differ from its own; check its config.json"));
  }
  // Prefill runs some tokens twice through the last layer that has a cache (see Decoder::fill_cache). That would update
  // a recurrent state twice, so that layer must be attention.
  const auto has_cache = [](const AnyLayerSpec& layer) {
    return !std::holds_alternative<LayerSpec>(layer) || !std::get<LayerSpec>(layer).borrows_keys();
  };
  const auto from_last = std::views::reverse(spec.layers);
  const auto top = std::ranges::find_if(from_last, has_cache);
  if (top != from_last.end() && !std::holds_alternative<LayerSpec>(*top))
    throw Error(concat(source, " ends with linear attention; only models that end with full attention are supported"));
  if (spec.conv_kernel_size > 0 && (spec.conv_group_size < 1 || spec.hidden_size % spec.conv_group_size != 0)) {
    throw Error(concat(source, " has a conv_group_size of ", spec.conv_group_size,
                       ", which does not divide its hidden size; check its config.json"));
  }
  if (spec.intermediate_size < 1 || spec.intermediate_size % (8 * ranks) != 0) {
    throw Error(concat(source, " has an intermediate size of ", spec.intermediate_size,
                       ", which must be a multiple of 8 times --tensor-parallel-size (", ranks, ")"));
  }
}

Range share_of(int size, Shard shard) {
  if (size % shard.count != 0) {
    throw Error(concat("the model has a width of ", size, ", which ", shard.count,
                       " ranks cannot share; choose a --tensor-parallel-size that divides it"));
  }
  return {size / shard.count * shard.index, size / shard.count};
}

// The most values that an all-reduce sums for one row. Gemma with experts needs twice the hidden size: the routed
// experts' sum and the shared expert's output have separate norms, so they are all-reduced as two vectors.
int all_reduced_width(const DecoderSpec& spec) {
  if (spec.traits().expert_names.routed_output_norm == nullptr) return spec.hidden_size;
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    if (std::holds_alternative<ExpertsSpec>(spec.feed_forward(index))) return 2 * spec.hidden_size;
  }
  return spec.hidden_size;
}

HeadShare::HeadShare(const LayerSpec& layer, Shard shard)
    : heads(share_of(layer.heads, shard)),
      kv_heads{layer.kv_heads * shard.index / shard.count, std::max(1, layer.kv_heads / shard.count)} {}

std::vector<CachedLayer> cached_layers(const DecoderSpec& spec, int ranks, CacheCodec codec,
                                       std::span<const int> unquantized) {
  std::vector<CachedLayer> layers;
  layers.reserve(spec.layers.size());
  // Sliding-window layers never go below 8 bits. Their cache does not grow with the context, so 4 bits would save
  // little.
  const CacheCodec window_codec = codec == CacheCodec::kInt4 ? CacheCodec::kInt8 : codec;
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    if (const auto* delta_net = std::get_if<DeltaNetLayerSpec>(&spec.layers[index])) {
      layers.push_back(CachedLayer::recurrent(delta_net_share(*delta_net, ranks)));
      continue;
    }
    const LayerSpec& layer = *spec.attention_layer(index);
    if (layer.borrows_keys()) continue;
    layers.push_back({HeadShare(layer, {0, ranks}).kv_heads.count, layer.head_dim, layer.window,
                      has_compact_keys(spec, layer), layer.cache_kind() == CacheKind::kWindow ? window_codec : codec});
    if (std::ranges::find(unquantized, index) != unquantized.end()) layers.back().codec = CacheCodec::kHalf;
  }
  return layers;
}

}  // namespace ampflash
