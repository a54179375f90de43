#pragma once

#include <array>
#include <vector>

#include "core/thread_pool.h"
#include "kernels/cpu/linear_band.h"

namespace ampflash::cpu {

// Rows rounded as kernels/int8_rows.h says, and their product with int4 weights in integers.
class Int8Rows {
 public:
  Int8Rows(const Bf16* x, int64_t stride, int rows, const Matrix& weights, ThreadPool& threads);

  void multiply_band(int first_output, Band* sums) const;

  // One row's inputs for one tile.
  struct Step {
    std::array<uint32_t, size_t{2} * kTileWordRows> codes;  // those for a word's low nibbles, then for its high ones
    std::array<float, 4> scales;                            // of each group
    std::array<int32_t, 4> code_sums;
  };

 private:
  Matrix weights_;
  int rows_;
  std::vector<Step> steps_;  // [step][row]
};

}  // namespace ampflash::cpu
