#include "kernels/cache_codes.h"
#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/attention/instructions.cuh"
#include "kernels/cuda/int4_store.cuh"
#include "kernels/cuda/launch.cuh"

namespace ampflash::cuda {
namespace flash {
namespace {

constexpr int kLaneElements = kMaxHeadDim / kWarpSize;

// Quantizes one head to 4 bits. A lane takes kDims dimensions from each half of the head. The template recurses,
// doubling kDims, until the warp covers exactly `dims` dimensions.
template <int kDims = 1>
__device__ void write_int4(const uint16_t* source, HalfType type, int dims, uint8_t* head, float* scales) {
  constexpr int kHalf = kDims * kWarpSize;
  if (dims == 2 * kHalf) {
    Pack<float, kDims> low;
    Pack<float, kDims> high;
#pragma unroll
    for (int i = 0; i < kDims; ++i) {
      low.at[i] = unpack_halves(type, source[threadIdx.x * kDims + i]).x;
      high.at[i] = unpack_halves(type, source[kHalf + threadIdx.x * kDims + i]).x;
    }
    store_int4(low, high, kHalf, head, scales);
  } else if constexpr (2 * kHalf < kMaxHeadDim) {
    write_int4<2 * kDims>(source, type, dims, head, scales);
  }
}

// One warp writes one head of one row: the key if blockIdx.z is 0, and the value if it is 1. kInt4 is a template
// parameter because the 4-bit encoder needs many registers, which the other formats should not pay for.
template <bool kInt4>
__global__ void __launch_bounds__(kWarpSize) write_cache_kernel(const __grid_constant__ CacheWriteArgs args) {
  const int64_t row = blockIdx.x;
  const int64_t head = blockIdx.y;
  const bool is_key = blockIdx.z == 0;
  const PagedCache& cache = args.cache;
  const int dims = is_key && cache.compact_keys ? kCompactKeyDims : args.head_dim;
  const uint16_t* source =
      is_key ? static_cast<const uint16_t*>(args.k) + row * args.k_row_stride + head * args.k_head_stride
             : static_cast<const uint16_t*>(args.v) + row * args.v_row_stride + head * args.v_head_stride;
  const auto dim_of = [](int i) { return i * kWarpSize + static_cast<int>(threadIdx.x); };
  uint16_t halves[kLaneElements];
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) halves[i] = dim_of(i) < dims ? source[dim_of(i)] : 0;

  const int64_t slot = args.slots[row];
  if (slot < 0) return;
  const auto offset = [&](const auto& tensor) {
    return slot / cache.table.page_tokens * tensor.page_stride + slot % cache.table.page_tokens * tensor.token_stride +
           head * tensor.head_stride;
  };
  const PagedTensor& tensor = is_key ? cache.k : cache.v;
  if (!is_scaled(cache.codec)) {
    uint16_t* destination = static_cast<uint16_t*>(tensor.data) + offset(tensor);
#pragma unroll
    for (int i = 0; i < kLaneElements; ++i) {
      if (dim_of(i) < dims) destination[dim_of(i)] = halves[i];
    }
    return;
  }

  const PagedScales& scales = is_key ? cache.k_scales : cache.v_scales;
  uint8_t* destination = static_cast<uint8_t*>(tensor.data) + offset(tensor);
  if (kInt4) {
    write_int4(source, args.type, dims, destination, scales.data + offset(scales));
    return;
  }
  float peak = 0;
#pragma unroll
  for (const uint16_t half : halves) peak = fmaxf(peak, fabsf(unpack_halves(args.type, half).x));
  // The warp reduction instruction takes only integers, but non-negative floats compare as their bit patterns do.
  peak = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(peak)));
  const float scale = scales.per_token() ? cache_scale(cache.codec, peak) : scales.data[offset(scales)];
  if (scales.per_token() && threadIdx.x == 0) scales.data[offset(scales)] = scale;
#pragma unroll
  for (int i = 0; i < kLaneElements; ++i) {
    if (dim_of(i) < dims) {
      destination[dim_of(i)] = cache_code(cache.codec, scale == 0 ? 0 : unpack_halves(args.type, halves[i]).x / scale);
    }
  }
}

}  // namespace
}  // namespace flash

void write_attention_cache(const CacheWriteArgs& args, const Queue& queue) {
  check_int4_cache(args.cache, args.head_dim);
  if (args.rows <= 0) return;
  const bool is_int4 = args.cache.codec == CacheCodec::kInt4;
  launch(is_int4 ? flash::write_cache_kernel<true> : flash::write_cache_kernel<false>,
         dim3(args.rows, args.kv_heads, 2), kWarpSize, queue, args);
}

}  // namespace ampflash::cuda
