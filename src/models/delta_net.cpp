#include "core/errors.h"
#include "models/block.h"
#include "models/source.h"

namespace ampflash {

std::unique_ptr<Block> DeltaNetLayerSpec::load_mixer(const LayerSource& source, int /*cached_layer*/) const {
  throw Error(concat(source.checkpoint.source(), " has Gated DeltaNet layers, which cannot run yet"));
}

}  // namespace ampflash
