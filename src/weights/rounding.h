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

// Quantizes one group from the start of `pairs`: 128 weights for int4, 64 for int8. Each element of `pairs` holds two
// bf16 weights.
RoundedGroup round_group(std::span<const uint32_t> pairs, Codec codec);

// Quantizes a group of 128 weights of an embedding or LM head to 8 bits, and returns the high four bits as int4
// weights. `group` is the group's index in its row.
RoundedGroup round_coarse_group(std::span<const uint32_t> pairs, int group);

// Quantizes one token's row of an embedding or LM head to 8 bits, and writes the low four bits and the scales to `row`.
// `pairs` holds the bf16 weights, two to a word, padded with zeros to whole groups.
void round_remainders(std::span<const uint32_t> pairs, const Remainders& shape, std::byte* row);

}  // namespace ampflash
