#include "models/target.h"

#include <algorithm>

namespace ampflash {

Target::Target(const ModelSource& source, const TargetSpec& spec)
    : spec(spec),
      stored_embedding(source.checkpoint, spec.decoder.prefix + spec.decoder.traits().names.embedding, spec.vocab_size,
                       spec.decoder.hidden_size),
      stored_head(spec.tied_head ? stored_embedding
                                 : StoredLinear(source.checkpoint, spec.decoder.traits().names.head, spec.vocab_size,
                                                spec.decoder.hidden_size)),
      embedding(source, TokenTable::require_floats(stored_embedding), spec.table_codec, spec.head_in_halves),
      // Some checkpoints say that the head is untied, but store a copy of the embedding as the head. One table then
      // serves as both.
      head(spec.tied_head || stored_head.same_floats_as(stored_embedding)
               ? embedding
               : TokenTable(source, stored_head, spec.table_codec, spec.head_in_halves)),
      decoder(source, spec.decoder) {
  if (spec.decoder.layer_input_size > 0) layer_inputs.emplace(source, spec);
}

void Target::forward(const Pass& pass, const TokenId* tokens, std::span<const int> taps) const {
  embed(pass, tokens);
  decoder.forward(pass, spec.embedding_scale, taps);
}

// The top layers are the last layer that writes to the KV cache and all layers after it. They run on just the tokens
// that get logits, as `logit_pass`.
void Target::prefill(const Pass& pass, const TokenId* tokens, const PrefillOutputs& outputs) const {
  embed(pass, tokens);
  decoder.fill_cache(pass, spec.embedding_scale, outputs.taps);
  const Activations& gathered = outputs.logit_pass.activations;
  gather_rows(pass.backend(), gathered.residual, pass.activations.residual, outputs.logit_rows,
              spec.decoder.hidden_size);
  gather_rows(pass.backend(), gathered.normed, pass.activations.normed, outputs.logit_rows, spec.decoder.hidden_size);

  // An extra run gives the top layers' output for all tokens, as some drafters need. `logit_pass` is still computed on
  // its own: a prefill matmul's rounding depends on its number of rows, and the logits must not vary with the drafter.
  const auto is_top_layer = [&](int layer) { return layer >= decoder.first_top_layer(); };
  if (outputs.hidden_states || std::ranges::any_of(outputs.taps, is_top_layer))
    decoder.run_top_layers(pass, outputs.taps);

  if (outputs.logit_rows.empty()) return;
  if (layer_inputs) layer_inputs->keep_rows(pass, outputs.logit_rows);
  decoder.run_top_layers(outputs.logit_pass, {});
}

void Target::embed(const Pass& pass, const TokenId* tokens) const {
  embedding.embed(pass, tokens);
  const int width = spec.decoder.hidden_size;
  for (const ImageRows& image : pass.images) {
    // The decoder multiplies every row by the embedding scale, which must not apply to images. So divide the image's
    // features by that scale first.
    Bf16* rows = pass.activations.branch + int64_t{image.first_row} * width;
    pass.backend().for_cells(image.rows, width,
                             ScaleRows{rows, width, image.features, width, 1 / spec.embedding_scale});
  }
  if (layer_inputs) layer_inputs->make(pass, tokens);
}

}  // namespace ampflash
