// The Hadamard rotation of a quantized KV cache. It spreads a head's few large dimensions over all of them, which
// shrinks the quantization step. Each block of 64 dimensions is rotated on its own, so compact keys keep their blocks.
// The rotation is orthogonal and its own inverse: rotating queries and keys alike leaves the scores unchanged, and
// rotating attention's output undoes that of the values.
#pragma once

#include "kernels/attention.h"
#include "kernels/layer_cells.h"

namespace ampflash {

inline constexpr int kHadamardDims = 64;
inline constexpr float kHadamardGain = 0.125F;  // 1 / sqrt(kHadamardDims)

// fp8's steps follow each number's size, so it would gain nothing.
constexpr bool hadamard_keys(const PagedCache& cache) { return has_integer_codes(cache.codec); }

// Rotated values cost a kernel launch for the output, and gain little in 8 bits, unless they also serve as keys.
constexpr bool hadamard_values(const PagedCache& cache) {
  return cache.codec == CacheCodec::kInt4 || (cache.compact_keys && hadamard_keys(cache));
}

// The Walsh-Hadamard transform of kCount numbers, in place and without its gain.
template <int kCount>
AMPFLASH_HOST_DEVICE inline void hadamard_butterflies(float* values) {
  if constexpr (kCount > 1) {
    constexpr int kHalf = kCount / 2;
    hadamard_butterflies<kHalf>(values);
    hadamard_butterflies<kHalf>(values + kHalf);
    for (int i = 0; i < kHalf; ++i) {
      const float difference = values[i] - values[kHalf + i];
      values[i] += values[kHalf + i];
      values[kHalf + i] = difference;
    }
  }
}

// Rotates each block of each row in place; a cell (see cells.h).
struct HadamardRows {
  Bf16* x = nullptr;  // aligned to 16 bytes
  int64_t width = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int block) const {
    struct alignas(16) Block {
      Bf16 at[kHadamardDims];
    };
    Block* place = reinterpret_cast<Block*>(x + row * width) + block;
    Block halves = *place;
    float values[kHadamardDims];
    for (int i = 0; i < kHadamardDims; ++i) values[i] = to_float(halves.at[i]);
    hadamard_butterflies<kHadamardDims>(values);
    for (int i = 0; i < kHadamardDims; ++i) halves.at[i] = narrowed(values[i] * kHadamardGain);
    *place = halves;
  }
};

}  // namespace ampflash
