// All that the engine needs to know of a drafter, whatever its kind.
#pragma once

#include <memory>
#include <variant>

#include "drafters/assistant.h"
#include "drafters/dflash.h"
#include "drafters/prompt_lookup.h"

namespace ampflash {

using DrafterSpec = std::variant<std::monostate, DFlashSpec, AssistantSpec, PromptLookupSpec>;

// Throws unless the drafter fits the target.
void check_drafter(const DrafterSpec& spec, const TargetSpec& target, int ranks);

// The most slots of the cache that a sequence writes in one round.
int lookahead_of(const DrafterSpec& spec);

// They follow the target's.
std::vector<CachedLayer> cached_layers(const DrafterSpec& spec, const TargetSpec& target, int ranks, CacheCodec codec);

// Null for a drafter without weights.
std::unique_ptr<Checkpoint> open_weights(const DrafterSpec& spec);

// It keeps its rows and their results in `scratch`.
std::unique_ptr<Drafter> load_drafter(Loader& loader, const Checkpoint* weights, const DrafterSpec& spec,
                                      const Target& target, Shard shard, Arena& scratch);

}  // namespace ampflash
