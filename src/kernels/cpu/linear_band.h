// A band is 64 consecutive outputs of the CPU matmul. These functions load a band's weights from the tiled layout of
// kernels/matrix.h. SIMD lanes hold different outputs, so no sum needs a reduction across lanes.
#pragma once

#include <cstring>

#include "kernels/matrix.h"

namespace ampflash::cpu {

inline constexpr int kLanes = 8;
inline constexpr int kBandOutputs = 64;
inline constexpr int kBandVectors = kBandOutputs / kLanes;

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Integers = int32_t __attribute__((vector_size(kLanes * 4)));

// The build enables AVX only in individual functions. Elsewhere the compiler would align these vectors to 16 bytes, as
// for SSE, while the AVX functions assume 32. Hence the alignas.
struct alignas(kLanes * 4) Band {
  Floats at[kBandVectors];
};

template <typename T>
[[gnu::always_inline]] inline T load(const std::byte* source) {
  T value;
  std::memcpy(&value, source, sizeof(T));
  return value;
}

[[gnu::always_inline]] inline Words load_words(const std::byte* tile, int word_row, int output) {
  return load<Words>(tile + (word_row * kStripOutputs + output) * sizeof(uint32_t));
}

[[gnu::always_inline]] inline Floats load_scales(const std::byte* tile, const MatrixFormat& format, int first) {
  Floats scales{};
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto bits = load<uint16_t>(tile + kTileCodeBytes + (first + lane) * sizeof(uint16_t));
    scales[lane] = format.bf16_scales ? to_float(Bf16{bits}) : to_float(Fp16{bits});
  }
  return scales;
}

[[gnu::always_inline]] inline Words load_zeros(const std::byte* tile, const MatrixFormat& format, int first) {
  const uint32_t packed =
      format.has_zeros ? load<uint32_t>(tile + format.zeros_offset() + first / 2) : kSymmetricInt4Zero * 0x11111111U;
  return (Words{} + packed) >> Words{0, 4, 8, 12, 16, 20, 24, 28} & 15;
}

}  // namespace ampflash::cpu
