// The CUDA kernels' launchers. Each call only queues work, so all of them can be captured in a graph.
#pragma once

#include <cstddef>
#include <span>

#include "kernels/cuda/device.h"
#include "kernels/operation_list.h"

namespace ampflash::cuda {

// With hidden visibility, a kernel that is declared but not defined is a link error. Otherwise the Python module would
// link, and fail only at run time.
#define AMPFLASH_DECLARE(name, Args) [[gnu::visibility("hidden")]] void name(const Args& args, const Queue& queue);
AMPFLASH_OPERATIONS(AMPFLASH_DECLARE)
#undef AMPFLASH_DECLARE

void for_cells(int rows, int columns, const CellTask& task, const Queue& queue);

// How much of Queue::scratch `refine_logits` and `sample` use.
size_t refine_workspace_bytes(int rows, int vocab_size);
size_t sample_workspace_bytes(int rows, int vocab_size);

}  // namespace ampflash::cuda
