// Repacks weights from ggml's blocks into tiles, with every value kept exactly.
#pragma once

#include "weights/arrangement.h"

namespace ampflash {

// Chooses the format and the order in which tiles hold `inputs`, a rank's range of a ggml tensor's input channels.
Arrangement arrange_ggml(const TensorView& tensor, Range inputs, Q40As q4_0);

// Like arrange_ggml, for tensors that need one format but mix types such as Q4_K and Q6_K, neither of which can hold
// the other's values. `tensor` is any one of them. In every type with 256 weights to a block, a weight is exactly the
// sum of two Q6_K weights. So the format is Q6_K, and the tiles hold each input channel twice, once for each term.
Arrangement arrange_as_two_terms(const TensorView& tensor, Range inputs);

// Writes `rows` (output channels) of `tensor` to `tile`, which must start zeroed. `step` is the tile's index along the
// inputs. The i-th of those rows becomes the tile's output first_column + i * column_step.
void pack_ggml_rows(const TensorView& tensor, const Arrangement& arrangement, int step, Range rows, int first_column,
                    int column_step, std::byte* tile);

}  // namespace ampflash
