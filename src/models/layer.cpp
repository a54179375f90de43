#include "models/layer.h"

#include "models/convolution.h"
#include "models/layer_inputs.h"

namespace ampflash {

Layer::Layer(const LayerSource& source, int cached_layer, const Attention* key_owner) {
  const TensorNames& names = source.names();
  const int hidden = source.decoder.hidden_size;
  mixer_norm_ = source.norm(names.mixer_norm, hidden);
  mixer_output_norm_ = source.norm(names.mixer_output_norm, hidden);
  feed_forward_norm_ = source.norm(names.feed_forward_norm, hidden);
  feed_forward_output_norm_ = source.norm(names.feed_forward_output_norm, hidden);
  if (names.layer_scalar != nullptr)
    scalar_ = source.checkpoint.tensor(source.path(names.layer_scalar), {1}, Content::kGains).number(0, 0);

  if (const auto* delta_net = std::get_if<DeltaNetLayerSpec>(&source.decoder.layers[source.index])) {
    mixer_ = delta_net->load_mixer(source, cached_layer);
  } else {
    auto attention = std::make_unique<Attention>(source, cached_layer, key_owner);
    attention_ = attention.get();
    mixer_ = with_convolutions(std::move(attention), source, "attention_conv");
  }
  const auto load = [&](const auto& spec) { return spec.load(source); };
  feed_forward_ = with_convolutions(std::visit(load, source.decoder.feed_forward(source.index)), source, "mlp_conv");
  layer_input_ = load_layer_input_block(source);
  if (layer_input_) layer_input_output_norm_ = source.norm(names.layer_input_output_norm, hidden);
}

void Layer::forward(ResidualStream& stream) const {
  stream.normalize(mixer_norm_);
  mixer_->forward(stream);
  stream.add_branch(mixer_output_norm_);

  stream.normalize(feed_forward_norm_);
  feed_forward_->forward(stream);
  stream.add_branch(feed_forward_output_norm_);

  if (layer_input_) {
    layer_input_->forward(stream);
    stream.add_branch(layer_input_output_norm_);
  }
  stream.scale(scalar_);
}

WeightsRead Layer::weights_read() const {
  WeightsRead read = mixer_->weights_read();
  read += feed_forward_->weights_read();
  if (layer_input_) read += layer_input_->weights_read();
  return read;
}

}  // namespace ampflash
