#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "engine/grammar.h"

namespace ampflash::bindings {

// Null for None.
inline std::shared_ptr<Grammar> read_grammar(nanobind::handle /*object*/) { return nullptr; }

}  // namespace ampflash::bindings
