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
  // Only for ggml's types with `keeps_codes`. A slab is 32 consecutive inputs of a row in the file. This lists the
  // indices of the slabs that the tiles hold, in the tiles' order.
  std::vector<int32_t> slabs;
  bool has_two_terms = false;  // each weight is stored as the sum of two Q6_K weights, so the tiles hold `slabs` twice
};

// Which codec Q4_0 weights get. Both hold them exactly, but Codec::kInt4 has more kernels.
enum class Q40As : uint8_t { kInt4, kGgml };

// Whether the module is in one of ggml's types and has no more bits than `widest`, so that it need not be requantized.
bool keeps_ggml_type(const StoredLinear& module, Codec widest);
// Whether both modules have the same ggml type and the same column order, so that they can share tiles.
bool have_one_ggml_type(const StoredLinear& first, const StoredLinear& second);

// Picks the smallest weight format that represents all the modules exactly, or bf16 if there is none. If that format
// has more bits than `widest`, the weights are quantized to `widest` instead.
Arrangement arrange(std::span<const StoredLinear* const> modules, Range inputs, Codec widest,
                    Q40As q4_0 = Q40As::kInt4);
// Like arrange(), for several matrices that must all get the same format and the same size in bytes. Each is given as a
// list of modules, and gets its own Arrangement::order.
std::vector<Arrangement> arrange_alike(std::span<const std::span<const StoredLinear* const>> matrices, Range inputs,
                                       Codec widest, Q40As q4_0 = Q40As::kInt4);

}  // namespace ampflash
