#pragma once

#include "bindings/fields.h"
#include "engine/spec.h"

namespace ampflash::bindings {

TargetSpec read_target(nb::handle object);
DrafterSpec read_drafter(nb::handle object);

}  // namespace ampflash::bindings
