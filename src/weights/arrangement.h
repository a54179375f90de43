// Chooses one weight format and one order of input channels for the modules that are fused into a matrix, such as q, k
// and v.
#pragma once

#include <span>
#include <vector>

#include "weights/stored_linear.h"

namespace ampflash {

struct Arrangement {
  MatrixFormat format;
  // True: the checkpoint's quantized values are kept exactly. False: they are read as bf16 and rounded to `format`.
  bool keeps_codes = false;
  // The input channels sorted by quantization group, with kNoInput as padding. Empty if they keep their own order.
  std::vector<int32_t> order;
};

// Picks the smallest weight format that represents all the modules exactly, or bf16 if there is none. If that format
// has more bits than `widest`, the weights are quantized to `widest` instead.
Arrangement arrange(std::span<const StoredLinear* const> modules, Range inputs, Codec widest);

}  // namespace ampflash
