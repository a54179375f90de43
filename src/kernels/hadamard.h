// The Hadamard rotation that is applied before quantizing the KV cache. It spreads outlier dimensions over their
// neighbours, which reduces the quantization error. Each run of 64 dimensions is rotated separately, so that the key
// dimensions that PagedCache::compact_keys stores (0-63 and 256-319) never mix with the others.
//
// The rotation is orthogonal and its own inverse. So rotating both queries and keys leaves the scores unchanged, and
// rotating attention's output undoes the rotation of the values.
#pragma once

#include "kernels/attention.h"
#include "kernels/layer_cells.h"

namespace ampflash {

inline constexpr int kHadamardDims = 64;
inline constexpr float kHadamardGain = 0.125F;  // 1 / sqrt(kHadamardDims)

// Whether keys get the Hadamard rotation. It helps only integer formats, since fp8 already copes with outliers.
constexpr bool hadamard_keys(const PagedCache& cache) { return has_integer_codes(cache.codec); }

// Whether values get the Hadamard rotation. Undoing it costs a kernel launch, so an 8-bit cache normally skips it. But
// with `compact_keys`, attention reads most of a key from the value, so values must be rotated whenever keys are.
constexpr bool hadamard_values(const PagedCache& cache) {
  return cache.codec == CacheCodec::kInt4 || (cache.compact_keys && hadamard_keys(cache));
}

// The unnormalised Walsh-Hadamard transform of kCount numbers, in place.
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

// Applies the Hadamard rotation to each row in place, 64 elements a call. Launch it with Backend::for_cells.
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
