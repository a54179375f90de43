#pragma once

#include "bindings/fields.h"
#include "weights/checkpoint.h"

namespace ampflash::bindings {

CheckpointSpec read_checkpoint(nb::handle object);

}  // namespace ampflash::bindings
