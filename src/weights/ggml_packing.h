// Repacks weights from ggml's blocks into tiles, with every value kept exactly.
#pragma once

#include "weights/arrangement.h"

namespace ampflash {

// Chooses the format and the order in which tiles hold `inputs`, a rank's range of a ggml tensor's input channels.
Arrangement arrange_ggml(const TensorView& tensor, Range inputs, Q40As q4_0);

// Like arrange_ggml, for a matrix that mixes types such as Q4_K and Q6_K, neither of which can hold the other's values.
// A weight of any type with blocks of 256 is exactly the sum of two Q6_K weights, so the tiles hold each input twice.
Arrangement arrange_as_two_terms(const TensorView& tensor, Range inputs);

// Writes `rows` (output channels) of `tensor` to `tile`, which must start zeroed. `step` is the tile's index along the
// inputs. The i-th of those rows becomes the tile's output first_column + i * column_step.
void pack_ggml_rows(const TensorView& tensor, const Arrangement& arrangement, int step, Range rows, int first_column,
                    int column_step, std::byte* tile);

}  // namespace ampflash
