// Repacks weights from ggml's blocks into tiles, with every value kept exactly.
#pragma once

#include "weights/arrangement.h"

namespace ampflash {

// Arranges a rank's range of a ggml tensor's input channels.
Arrangement arrange_ggml(const TensorView& tensor, Range inputs, Q40As q4_0);

// Writes one output channel's weights to a zeroed tile, as its output `column`. `slabs` says which runs of 32 inputs of
// the tensor's row go there; there may be fewer than the tile has room for.
void pack_ggml_row(const TensorView& tensor, int row, std::span<const int32_t> slabs, const MatrixFormat& format,
                   int column, std::byte* tile);

}  // namespace ampflash
