#pragma once

#include <array>
#include <vector>

#include "core/thread_pool.h"
#include "kernels/cpu/linear_band.h"

namespace ampflash::cpu {

// The CPU's W4A8 matmul: holds activations quantized to int8, with a scale for each group (kernels/int8_rows.h), and
// multiplies them by int4 weights.
class Int8Rows {
 public:
  Int8Rows(const Bf16* x, int64_t stride, int rows, const Matrix& weights, ThreadPool& threads);

  void multiply_band(int first_output, Band* sums) const;

  // One row's int8 activations for one weight tile's range of input features.
  struct Step {
    // The int8 activations, four to a 32-bit word. A word of eight int4 weights matches two words here: the first
    // multiplies its four low nibbles, and the second its four high nibbles.
    std::array<uint32_t, size_t{2} * kTileWordRows> codes;
    std::array<float, 4> scales;  // the activations' scale in each quantization group of the tile
    std::array<int32_t, 4> code_sums;
  };

 private:
  Matrix weights_;
  int rows_;
  std::vector<Step> steps_;  // indexed by [weight tile along K][row]
};

}  // namespace ampflash::cpu
