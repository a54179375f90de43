// The CPU kernels. All are row-invariant: a row's result does not depend on the other rows of the batch.
#pragma once

#include "core/thread_pool.h"
#include "kernels/operation_list.h"

namespace ampflash::cpu {

// With hidden visibility, a kernel that is declared but not defined is a link error. Otherwise the Python module would
// link, and fail only at run time.
#define AMPFLASH_DECLARE(name, Args) [[gnu::visibility("hidden")]] void name(const Args& args, ThreadPool& threads);
AMPFLASH_OPERATIONS(AMPFLASH_DECLARE)
#undef AMPFLASH_DECLARE

void linear(const LinearArgs& args, ThreadPool& threads);
void for_cells(int rows, int columns, const CellTask& task, ThreadPool& threads);

}  // namespace ampflash::cpu
