#include "models/target.h"

namespace ampflash {

Target::Target(Loader& loader, const Checkpoint& checkpoint, const TargetSpec& spec, Shard shard)
    : spec(spec),
      stored_embedding(checkpoint, spec.decoder.prefix + "embed_tokens", spec.vocab_size, spec.decoder.hidden_size),
      embedding(loader, TokenTable::require_floats(stored_embedding), shard),
      head(spec.tied_head
               ? embedding
               : TokenTable(loader, {checkpoint, "lm_head", spec.vocab_size, spec.decoder.hidden_size}, shard)),
      decoder(loader, checkpoint, spec.decoder, shard, 0) {}

}  // namespace ampflash
