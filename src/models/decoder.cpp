#include "models/decoder.h"

#include <algorithm>

namespace ampflash {

Decoder::Decoder(const ModelSource& source, const DecoderSpec& spec, const Decoder* target)
    : spec_(spec),
      cached_layers_end_(target != nullptr ? target->cached_layers_end_ : 0),
      final_norm_(source.loader.gains(source.checkpoint, spec.prefix + spec.traits().names.final_norm + ".weight",
                                      spec.hidden_size, spec.norm_offset)) {
  const std::vector<Layer>& lenders = target != nullptr ? target->layers_ : layers_;
  for (int index = 0; index < std::ssize(spec.layers); ++index) {
    const LayerSpec* layer = spec.attention_layer(index);
    const Attention* key_owner =
        layer != nullptr && layer->borrows_keys() ? &lenders[layer->keys_from].attention() : nullptr;
    layers_.emplace_back(LayerSource{source, spec, index}, cached_layers_end_, key_owner);
    if (key_owner != nullptr) continue;
    ++cached_layers_end_;
    first_top_layer_ = index;
  }
}

void Decoder::forward(const Pass& pass, float embedding_scale, std::span<const int> taps) const {
  ResidualStream stream(pass, spec_.hidden_size, spec_.norm_epsilon);
  stream.start(embedding_scale);
  tap(stream, kEmbeddingTap, taps);
  finish(stream, 0, taps);
}

void Decoder::fill_cache(const Pass& pass, float embedding_scale, std::span<const int> taps) const {
  ResidualStream stream(pass, spec_.hidden_size, spec_.norm_epsilon);
  stream.start(embedding_scale);
  tap(stream, kEmbeddingTap, taps);
  run_layers(stream, 0, first_top_layer_, taps);
  const Layer& top = layers_[first_top_layer_];
  stream.normalize(top.mixer_norm());
  stream.flush();
  top.attention().cache_context(pass);
}

void Decoder::run_top_layers(Pass pass, std::span<const int> taps) const {
  pass.keys_are_cached = true;
  ResidualStream stream(pass, spec_.hidden_size, spec_.norm_epsilon);
  finish(stream, first_top_layer_, taps);
}

void Decoder::tap(ResidualStream& stream, int layer, std::span<const int> taps) const {
  const int64_t width = spec_.hidden_size;
  if (const auto found = std::ranges::find(taps, layer); found != taps.end())
    stream.copy_to(stream.pass().activations.taps + (found - taps.begin()) * width, std::ssize(taps) * width);
}

void Decoder::run_layers(ResidualStream& stream, int first, int end, std::span<const int> taps) const {
  for (int index = first; index < end; ++index) {
    layers_[index].forward(stream);
    tap(stream, index, taps);
  }
}

void Decoder::finish(ResidualStream& stream, int first_layer, std::span<const int> taps) const {
  run_layers(stream, first_layer, static_cast<int>(layers_.size()), taps);
  stream.normalize(final_norm_);
  stream.flush();
}

WeightsRead Decoder::weights_read() const {
  WeightsRead read;
  for (const Layer& layer : layers_) read += layer.weights_read();
  return read;
}

}  // namespace ampflash
