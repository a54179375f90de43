#pragma once

#include <memory>

#include "backend/backend.h"

namespace ampflash {

std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace ampflash
