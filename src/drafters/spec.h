#pragma once

#include <variant>

#include "drafters/dflash.h"
#include "drafters/prompt_lookup.h"

namespace ampflash {

using DrafterSpec = std::variant<std::monostate, DFlashSpec, PromptLookupSpec>;

}  // namespace ampflash
