#pragma once

#include <nanobind/nanobind.h>

namespace ampflash::bindings {

// python/ampflash/_native.pyi describes the result.
void bind_cards(nanobind::module_& module);

}  // namespace ampflash::bindings
