#include "drafters/spec.h"

namespace ampflash {

void check_drafter(const DrafterSpec& spec, const TargetSpec& target, int ranks) {
  if (const auto* dflash = std::get_if<DFlashSpec>(&spec)) check_dflash(*dflash, target, ranks);
  if (const auto* assistant = std::get_if<AssistantSpec>(&spec)) check_assistant(*assistant, target, ranks);
  if (const auto* lookup = std::get_if<PromptLookupSpec>(&spec)) check_prompt_lookup(*lookup);
}

int lookahead_of(const DrafterSpec& spec) {
  if (const auto* dflash = std::get_if<DFlashSpec>(&spec)) {
    return dflash->drafting == Drafting::kChains ? std::max(dflash->block_size, 1 + dflash->depth) : kMaxTreeRows;
  }
  if (const auto* assistant = std::get_if<AssistantSpec>(&spec)) return 1 + assistant->depth;
  if (const auto* lookup = std::get_if<PromptLookupSpec>(&spec)) return 1 + lookup->depth;
  return 1;
}

std::vector<CachedLayer> cached_layers(const DrafterSpec& spec, const TargetSpec& target, int ranks, CacheCodec codec) {
  if (const auto* dflash = std::get_if<DFlashSpec>(&spec)) return cached_layers(dflash->decoder, ranks, codec);
  if (const auto* assistant = std::get_if<AssistantSpec>(&spec)) return {cached_states(*assistant, target)};
  return {};
}

std::unique_ptr<Checkpoint> open_weights(const DrafterSpec& spec) {
  if (const auto* dflash = std::get_if<DFlashSpec>(&spec)) return open_checkpoint(dflash->checkpoint);
  if (const auto* assistant = std::get_if<AssistantSpec>(&spec)) return open_checkpoint(assistant->checkpoint);
  return nullptr;
}

std::unique_ptr<Drafter> load_drafter(Loader& loader, const Checkpoint* weights, const DrafterSpec& spec,
                                      const Target& target, Shard shard, Arena& scratch) {
  if (const auto* dflash = std::get_if<DFlashSpec>(&spec)) {
    return std::make_unique<DFlash>(loader, *weights, *dflash, target, shard, scratch);
  }
  if (const auto* assistant = std::get_if<AssistantSpec>(&spec)) {
    return std::make_unique<Assistant>(loader, *weights, *assistant, target, shard, scratch);
  }
  return std::make_unique<Drafter>();
}

}  // namespace ampflash
