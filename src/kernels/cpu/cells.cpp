#include "kernels/cpu/operations.h"

namespace ampflash::cpu {

void for_cells(int rows, int columns, const CellTask& task, ThreadPool& threads) {
  threads.for_each(rows, [&](int64_t row) {
    const auto run_row = [&](const auto& cell) {
      for (int column = 0; column < columns; ++column) cell(static_cast<int>(row), column);
    };
    std::visit(run_row, task);
  });
}

}  // namespace ampflash::cpu
