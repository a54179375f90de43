// The instructions and number conversions that only attention uses.
#pragma once

#include <cuda_fp16.h>

#include <climits>
#include <cstdint>
#include <limits>

#include "kernels/attention.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda::flash {

// The element type of the KV cache. Like CacheCodec, except that kHalf becomes bf16 or fp16, whichever the queries are.
enum class Element : uint8_t { kBf16, kFp16, kInt8, kFp8, kInt4 };

constexpr bool is_scaled(Element element) { return element != Element::kBf16 && element != Element::kFp16; }

inline constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Returns `pointer`, but hides its origin, so that the optimiser does not recompute the address at every use.
template <typename T>
__device__ __forceinline__ T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// A no-op shuffle, which forces the compiler to compute `value` here and not later at its first use.
__device__ __forceinline__ uint32_t pinned(uint32_t value) { return __shfl_xor_sync(kAllLanes, value, 0); }

// A 16-byte load that is issued at the point of the call. `volatile` keeps the compiler from moving it down, past a
// barrier, to the first use of its result.
__device__ __forceinline__ uint4 load_now(const void* source) {
  uint4 words;
  asm volatile("ld.global.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(source));
  return words;
}

// Starts a copy of 16 or 4 bytes into shared memory. If `wanted` is false, it reads nothing and writes zeros.
template <int kBytes>
__device__ __forceinline__ void fetch_or_zero(uint32_t destination, const void* source, bool wanted) {
  if constexpr (kBytes == 16) {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p;}"
                 :
                 : "r"(destination), "l"(source), "r"(static_cast<uint32_t>(wanted)));
  } else {
    static_assert(kBytes == 4);
    asm volatile("{.reg .pred p; setp.eq.u32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, p;}"
                 :
                 : "r"(destination), "l"(source), "r"(static_cast<uint32_t>(wanted)));
  }
}

__device__ __forceinline__ void load_words(uint32_t (&words)[4], uint32_t address) {
  asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address));
}

// A barrier for kThreads of the block's threads.
template <int kThreads>
__device__ __forceinline__ void sync_named(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

// Like sync_named, and returns whether any of the threads passed a true `flag`.
template <int kThreads>
__device__ __forceinline__ bool sync_named_any(int barrier, bool flag) {
  uint32_t any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(barrier), "n"(kThreads), "r"(static_cast<uint32_t>(flag))
               : "memory");
  return any != 0;
}

// The warp's maximum, by the redux instruction, which takes only integers. Flipping the low 31 bits of negative floats
// makes all floats compare correctly as signed integers.
__device__ __forceinline__ float warp_max(float x) {
  const auto reorder = [](int bits) { return bits ^ (bits >> 31 & INT_MAX); };
  return __int_as_float(reorder(__reduce_max_sync(kAllLanes, reorder(__float_as_int(x)))));
}

__device__ __forceinline__ float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float fast_log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

template <bool kBf16>
__device__ __forceinline__ uint32_t pack_halves(float low, float high) {
  uint32_t word;
  if constexpr (kBf16) {
    word = narrow_pair(low, high);
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <bool kBf16>
__device__ __forceinline__ float2 unpack_halves(uint32_t word) {
  if constexpr (kBf16) return widen_pair(word);
  return __half22float2(reinterpret_cast<const __half2&>(word));
}

__device__ __forceinline__ uint32_t pack_halves(HalfType type, float low, float high) {
  return type == HalfType::kBf16 ? pack_halves<true>(low, high) : pack_halves<false>(low, high);
}

__device__ __forceinline__ float2 unpack_halves(HalfType type, uint32_t word) {
  return type == HalfType::kBf16 ? unpack_halves<true>(word) : unpack_halves<false>(word);
}

// Dequantizes the int8 codes in bytes 0 and 2 to two fp16. With its sign bit flipped and 0x64 as the high byte, a code
// b reads as the fp16 value 1,152 + b. Subtracting kBias, which is 1,152, leaves b.
__device__ __forceinline__ uint32_t decode_even_int8(uint32_t bytes) {
  constexpr uint32_t kBias = 0x64806480U;
  uint32_t word;
  asm("{.reg .b32 t; lop3.b32 t, %1, 0x00ff00ff, %2, 0x6a; sub.f16x2 %0, t, %2;}"
      : "=r"(word)
      : "r"(bytes), "r"(kBias));
  return word;
}

// Dequantizes the e4m3 codes in bytes 1 and 3 to two fp16, by moving their fields into place. The exponent's bias is
// not adjusted from e4m3's 7 to fp16's 15, so each result is the code's value / 256, subnormals included.
__device__ __forceinline__ uint32_t decode_odd_fp8(uint32_t bytes) {
  return (bytes & 0x80008000U) | (bytes >> 1 & 0x3f803f80U);
}

struct DecodedBytes {
  uint32_t even;  // bytes 0 and 2, as two fp16; `odd` has bytes 1 and 3
  uint32_t odd;
};

template <Element kElement>
__device__ __forceinline__ DecodedBytes decode_bytes(uint32_t bytes) {
  // A 4-bit cache is decoded as int8, because TileLoader::expand() has already converted its tiles.
  constexpr bool kIsInteger = kElement == Element::kInt8 || kElement == Element::kInt4;
  static_assert(kIsInteger || kElement == Element::kFp8, "this cache type has no decoder");
  if constexpr (kIsInteger) return {decode_even_int8(bytes), decode_even_int8(bytes >> 8)};
  return {decode_odd_fp8(bytes << 8), decode_odd_fp8(bytes)};
}

__device__ __forceinline__ float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

__device__ __forceinline__ float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

}  // namespace ampflash::cuda::flash
