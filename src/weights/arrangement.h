// The one format, and the one order of inputs, that the modules of a matrix share.
#pragma once

#include <span>
#include <vector>

#include "weights/stored_linear.h"

namespace ampflash {

struct Range {
  int first = 0;
  int count = 0;
};

struct Arrangement {
  MatrixFormat format;
  bool keeps_codes = false;    // otherwise the modules are read as bf16, and rounded to `format`
  std::vector<int32_t> order;  // as in Matrix, and empty where the inputs stay in place
};

// The smallest that holds every module exactly, or else bf16. Whatever is wider than `widest` is rounded to it.
Arrangement arrange(std::span<const StoredLinear* const> modules, Range inputs, Codec widest);

}  // namespace ampflash
