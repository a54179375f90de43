// Rounding floating-point weights to integers at load.
#pragma once

#include <array>
#include <span>

#include "kernels/remainders.h"

namespace ampflash {

// One output's column of a tile in `rounded_format`.
struct RoundedGroup {
  std::array<uint32_t, kTileWordRows> words;
  Bf16 scale;
};

// Each of `pairs` holds two bf16 weights; the codec's tile_inputs() weights are read.
RoundedGroup round_group(std::span<const uint32_t> pairs, Codec codec);

// Writes one token's row of `shape`. `pairs` holds its weights, filled up with zeros to whole groups.
void round_remainders(std::span<const uint32_t> pairs, const Remainders& shape, std::byte* row);

}  // namespace ampflash
