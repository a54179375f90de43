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
  // For ggml's types that keep their codes: which of the file's runs of 32 inputs the tiles hold, in order.
  std::vector<int32_t> slabs;
};

// Q4_0 is also plain int4, which has more kernels.
enum class Q40As : uint8_t { kInt4, kGgml };

// Whether the module is in one of ggml's types and will keep it, having no more bits than `widest`.
bool keeps_ggml_type(const StoredLinear& module, Codec widest);
// Whether two such modules can share tiles.
bool have_one_ggml_type(const StoredLinear& first, const StoredLinear& second);

// Picks the smallest weight format that represents all the modules exactly, or bf16 if there is none. If that format
// has more bits than `widest`, the weights are quantized to `widest` instead.
Arrangement arrange(std::span<const StoredLinear* const> modules, Range inputs, Codec widest,
                    Q40As q4_0 = Q40As::kInt4);
// The same for several matrices that must have one format and one size. Each may have an order of its own.
std::vector<Arrangement> arrange_alike(std::span<const std::span<const StoredLinear* const>> matrices, Range inputs,
                                       Codec widest, Q40As q4_0 = Q40As::kInt4);

}  // namespace ampflash
