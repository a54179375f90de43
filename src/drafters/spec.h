// The kinds of drafter. Each kind has a spec struct with `describe` and `load` methods, so no other code needs to know
// which kind is in use.
#pragma once

#include <memory>
#include <variant>

#include "drafters/assistant.h"
#include "drafters/dflash.h"
#include "drafters/mtp.h"
#include "drafters/prompt_lookup.h"

namespace ampflash {

using DrafterSpec = std::variant<std::monostate, DFlashSpec, AssistantSpec, MtpSpec, PromptLookupSpec>;

// Throws if the drafter is incompatible with the target. The result holds a pointer into `spec`, which must outlive it.
DrafterDescription describe_drafter(const DrafterSpec& spec, const TargetSpec& target, int ranks, CacheCodec codec);

std::unique_ptr<Drafter> load_drafter(const DrafterSpec& spec, const ModelSource& source, const Target& target);

}  // namespace ampflash
