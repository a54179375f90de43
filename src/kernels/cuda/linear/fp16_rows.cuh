// Converts the activations in one pipeline stage of shared memory from bf16 to fp16 in place, for Arithmetic::kFp16.
//
// Each row is scaled by a power of two that brings its largest magnitude in the stage to between 16 and 32. The fp16
// sums then cannot overflow: 128 inputs x 15 (the largest weight) x 32 is less than 65,504. An input loses no precision
// unless it is less than 2^-21 times the largest.
#pragma once

#include "kernels/cuda/linear/magnitudes.cuh"
#include "kernels/cuda/linear/operands.cuh"

namespace ampflash::cuda {

// Each thread converts the chunks that it copied itself, so no barrier is needed between the copy and this call.
template <typename StageT>
__device__ __forceinline__ void narrow_rows(std::byte* stage) {
  static_assert(StageT::kCodec == Codec::kInt4, "wider codes would need more room");
  constexpr int kRowsAtOnce = StageT::kThreads / StageT::kRowChunks;
  constexpr int kChunks = ceil_div(StageT::kRows, kRowsAtOnce);
  constexpr uint32_t kExponentOne = 0x80;
  const auto own_row = static_cast<int>(threadIdx.x / StageT::kRowChunks);
  const auto own_chunk = static_cast<int>(threadIdx.x % StageT::kRowChunks);
  std::byte* first = stage + StageT::row_offset(own_row, own_chunk);
  // Whether this thread's i-th row exists. All lanes of a warp get the same answer, which the shuffles need.
  const auto exists = [&](int i) {
    return (i + 1) * kRowsAtOnce <= StageT::kRows || i * kRowsAtOnce + own_row < StageT::kRows;
  };
  uint4 chunks[kChunks];
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (exists(i)) chunks[i] = load_as<uint4>(first + i * kRowsAtOnce * StageT::kRowBytes);
  }
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    if (!exists(i)) break;
    const uint32_t exponent = warp_reduce<StageT::kRowChunks>(greatest_magnitude(chunks[i]), Max{}) & 0x7f80U;
    const uint32_t scale = max(exponent, 5 * kExponentOne) - 4 * kExponentOne;
    const uint32_t reciprocals = (254 * kExponentOne - scale) * 0x10001U;
    const auto narrow = [reciprocals](uint32_t pair) {
      const __half2_raw halves = __float22half2_rn(widen_pair(multiply_add_pairs(pair, reciprocals, kSignBits)));
      return halves.x | static_cast<uint32_t>(halves.y) << 16;
    };
    store_as(first + i * kRowsAtOnce * StageT::kRowBytes,
             uint4{narrow(chunks[i].x), narrow(chunks[i].y), narrow(chunks[i].z), narrow(chunks[i].w)});
    if (own_chunk == 0) {
      store_as(stage + StageT::row_scale_offset(i * kRowsAtOnce + own_row), widen_pair(scale).x);
    }
  }
}

}  // namespace ampflash::cuda
