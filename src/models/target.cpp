#include "models/target.h"

namespace ampflash {

Target::Target(Loader& loader, const Checkpoint& checkpoint, const TargetSpec& spec, Shard shard)
    : spec(spec),
      stored_embedding(checkpoint, spec.decoder.prefix + "embed_tokens", spec.vocab_size, spec.decoder.hidden_size),
      stored_head(spec.tied_head ? stored_embedding
                                 : StoredLinear(checkpoint, "lm_head", spec.vocab_size, spec.decoder.hidden_size)),
      embedding(loader, TokenTable::require_floats(stored_embedding), shard, spec.table_codec, spec.head_in_halves),
      // Some checkpoints store their one table twice, and call it untied.
      head(spec.tied_head || stored_head.same_floats_as(stored_embedding)
               ? embedding
               : TokenTable(loader, stored_head, shard, spec.table_codec, spec.head_in_halves)),
      decoder(loader, checkpoint, spec.decoder, shard) {
  if (spec.decoder.layer_input_size > 0) layer_inputs.emplace(loader, checkpoint, spec, shard);
}

void Target::forward(const Pass& pass, const TokenId* tokens, std::span<const int> taps) const {
  embedding.embed(pass, tokens);
  const int width = spec.decoder.hidden_size;
  for (const ImageRows& image : pass.images) {
    // Features are not scaled as embeddings are, so this undoes it beforehand.
    Bf16* rows = pass.activations.branch + int64_t{image.first_row} * width;
    pass.backend().for_cells(image.rows, width,
                             ScaleRows{rows, width, image.features, width, 1 / spec.embedding_scale});
  }
  if (layer_inputs) layer_inputs->make(pass, tokens);
  decoder.forward(pass, spec.embedding_scale, taps);
}

}  // namespace ampflash
