// A CPU back end for tests that imitates a GPU's asynchrony: queued work runs only when `wait` demands it. It also
// imitates CUDA graphs. Tests without a GPU can thus catch a missing wait, a staging buffer that is reused too early,
// or a field missing from GraphKey. AMPFLASH_TEST_DEFERRED_CPU=1 makes the engine use this back end.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/releasable_memory.h"
#include "backend/team.h"

namespace ampflash {

// Makes one back end for each rank. They all share one work queue and one pool of `threads` threads. In sleep
// mode, `memories` has each rank's device memory.
std::vector<std::unique_ptr<Backend>> make_deferred_backends(
    Team& team, int threads, bool use_graphs = true, std::vector<std::shared_ptr<ReleasableMemory>> memories = {});

}  // namespace ampflash
