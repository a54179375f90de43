#include "runtime/loaded_models.h"

namespace ampflash {

LoadedModels::LoadedModels(const CheckedSpec& checked, Rank& rank, Arena& weights, Arena& tower_weights,
                           bool tower_on_host, Scratch& scratch, int threads) {
  const EngineSpec& spec = checked.spec;
  read_checkpoints({checked.target_weights.get(), checked.drafter_weights.get(), checked.vision_weights.get()}, [&] {
    Loader loader(*rank.backend, weights, threads);
    const auto source = [&](const std::unique_ptr<Checkpoint>& own) {
      return ModelSource{loader, own ? *own : *checked.target_weights, rank.shard, scratch};
    };
    target = std::make_unique<Target>(source(checked.target_weights), spec.target);
    drafter = load_drafter(spec.drafter, source(checked.drafter_weights), *target);
    Loader tower_loader(*rank.backend, tower_weights, threads);
    if (spec.vision) {
      const TowerSource own{source(checked.vision_weights), *spec.vision, *rank.backend, tower_loader, tower_on_host,
                            spec.target.decoder.hidden_size};
      tower = std::visit([&](const auto& kind) { return kind.load(own); }, spec.vision->tower);
    }
    rank.backend->synchronize();  // queued uploads may still be reading the loaders' staging buffers
  });
}

std::vector<const Decoder*> LoadedModels::decoders() const {
  std::vector<const Decoder*> all{&target->decoder};
  if (drafter->decoder() != nullptr) all.push_back(drafter->decoder());
  return all;
}

}  // namespace ampflash
