#pragma once

#include <memory>

#include "backend/backend.h"

namespace ampflash {

// A back end that queues nothing: each operation runs during its call, on a pool of `threads` threads.
std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace ampflash
