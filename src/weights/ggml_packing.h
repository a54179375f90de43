// Repacks weights from ggml's blocks into tiles, with every value kept exactly.
#pragma once

#include "weights/arrangement.h"

namespace ampflash {

// Chooses the format and the order in which tiles hold `inputs`, a rank's range of a ggml tensor's input channels.
Arrangement arrange_ggml(const TensorView& tensor, Range inputs, Q40As q4_0);

// Writes one `row` (output channel) of `tensor` to `tile`, as the tile's output `column`. The tile must start zeroed.
// `slabs` lists which of the row's slabs (runs of 32 inputs) go into the tile, and need not fill it.
void pack_ggml_row(const TensorView& tensor, int row, std::span<const int32_t> slabs, const MatrixFormat& format,
                   int column, std::byte* tile);

}  // namespace ampflash
