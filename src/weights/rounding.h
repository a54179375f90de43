// Round-to-nearest quantization of bf16 weights at load time.
#pragma once

#include <array>
#include <span>

#include "kernels/remainders.h"

namespace ampflash {

// One quantization group, rounded at load: the packed int4 or int8 weights of one output channel, and their scale.
struct RoundedGroup {
  std::array<uint32_t, kTileWordRows> words;
  Bf16 scale;
};

// Quantizes one group from the start of `pairs`: 128 weights for int4, 64 for int8. Each word holds two bf16 weights.
RoundedGroup round_group(std::span<const uint32_t> pairs, Codec codec);

// Like round_group, for the coarse half of an 8-bit table (kernels/remainders.h). `group` is its index in its row.
RoundedGroup round_coarse_group(std::span<const uint32_t> pairs, int group);

// Writes the other half of one token's weights to `row`. `pairs` is padded with zeros to whole groups.
void round_remainders(std::span<const uint32_t> pairs, const Remainders& shape, std::byte* row);

}  // namespace ampflash
