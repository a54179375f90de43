#pragma once

#include <memory>

#include "backend/backend.h"

namespace ampflash {

class ReleasableMemory;

// A back end that queues nothing: each operation runs during its call, on a pool of `threads` threads. `memory` is
// given only in sleep mode.
std::unique_ptr<Backend> make_cpu_backend(int threads, std::shared_ptr<ReleasableMemory> memory = nullptr);

}  // namespace ampflash
