// The 4-bit cache's writers, against a decoder written from the format's description in cache_codes.h.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cache/layout.h"
#include "core/errors.h"
#include "every_backend.h"
#include "kernels/cpu/attention.h"
#include "kernels/cpu/attention_codecs.h"
#include "kernels/cuda/attention/attention.h"

namespace ampflash::testing {
namespace {

constexpr int kPageTokens = 32;
constexpr uint32_t kUnwritten = 0xdeadbeef;

std::vector<float> decoded(const PagedTensor& tensor, const PagedScales& scales, int token, int dims) {
  const uint8_t* bytes = static_cast<const uint8_t*>(tensor.data) + token * tensor.token_stride;
  const uint32_t* words = reinterpret_cast<const uint32_t*>(scales.data) + token * scales.token_stride;
  std::vector<float> values(dims);
  for (int dim = 0; dim < dims; ++dim) {
    const int nibble = bytes[dim / 8 * 4 + dim % 4] >> (dim % 8 < 4 ? 0 : 4) & 15;
    const auto field = static_cast<int>(words[dim / 64] >> (dim % 64 / 16 * 5) & 31);
    const auto exponent = static_cast<int>(words[0] >> 27);
    const float scale = std::ldexp(1 + static_cast<float>(words[0] >> 20 & 127) / 128, exponent - 20);
    values[dim] = static_cast<float>((nibble - 8) * (field < 16 ? field : field - 32)) * scale;
  }
  return values;
}

// The squared error of llama.cpp's q4_0, which also takes 4.5 bits: in each 32 numbers, the largest becomes -8.
double q4_0_error(std::span<const Bf16> values) {
  double error = 0;
  for (size_t first = 0; first < values.size(); first += 32) {
    const auto group = values.subspan(first, 32);
    const double step = to_float(std::ranges::max(group, {}, [](Bf16 x) { return std::abs(to_float(x)); })) / -8.0;
    for (const Bf16 x : group) error += std::pow(std::min(std::round(to_float(x) / step), 7.0) * step - to_float(x), 2);
  }
  return error;
}

// Writes `rows` as both keys and values from token 0 on, and returns the page.
std::vector<uint32_t> written(Backend& backend, Target target, const CacheLayout& layout, int dims,
                              const std::vector<Bf16>& rows) {
  const auto page = upload(backend, std::vector<uint32_t>(layout.block_bytes() / 4, kUnwritten));
  const auto source = upload(backend, rows);
  std::vector<int64_t> slots(rows.size() / dims);
  std::iota(slots.begin(), slots.end(), 0);
  const auto device_slots = upload(backend, slots);
  backend.synchronize();
  const CacheWriteArgs args{.k = source.get(),
                            .v = source.get(),
                            .k_row_stride = dims,
                            .v_row_stride = dims,
                            .slots = device_slots.get(),
                            .cache = layout.view(0, page.buffer.get(), nullptr),
                            .rows = static_cast<int>(slots.size()),
                            .kv_heads = 1,
                            .head_dim = dims};
  if (target == Target::kCpu) {
    cpu::write_attention_cache(args);
  } else {
    cuda::write_attention_cache(args, {});
    EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }
  return page.read();
}

TEST_P(EveryBackend, Int4CacheBeatsLlamaCppWithAsManyBits) {
  constexpr int kRows = kPageTokens - 1;
  for (const int dims : {64, 128, 256, 512}) {
    for (const float size : {1e-3F, 1.0F, 1e4F}) {
      SCOPED_TRACE(concat("head size ", dims, ", numbers of about ", size));
      const CacheLayout layout({{1, dims, 0, dims == 512, CacheCodec::kInt4}}, kPageTokens, 1);
      const int key_dims = dims == 512 ? 128 : dims;
      ASSERT_EQ(layout.block_bytes() * 8, kPageTokens * (key_dims + dims) * 9 / 2);
      const std::vector<Bf16> rows = random_bf16(size_t{kRows} * dims, size);
      std::vector<uint32_t> page = written(backend(), GetParam(), layout, dims, rows);
      EXPECT_EQ(std::ranges::count(page, kUnwritten), page.size() / kPageTokens);

      const PagedCache cache = layout.view(0, reinterpret_cast<std::byte*>(page.data()), nullptr);
      for (const auto& [tensor, scales, count] :
           {std::tuple(cache.k, cache.k_scales, key_dims), std::tuple(cache.v, cache.v_scales, dims)}) {
        double error = 0;
        double rival_error = 0;
        for (int row = 0; row < kRows; ++row) {
          const auto wanted = std::span(rows).subspan(size_t{1} * row * dims, count);
          const std::vector<float> found = decoded(tensor, scales, row, count);
          double along = 0;
          double squares = 0;
          for (int dim = 0; dim < count; ++dim) {
            error += std::pow(found[dim] - to_float(wanted[dim]), 2);
            along += found[dim] * to_float(wanted[dim]);
            squares += std::pow(to_float(wanted[dim]), 2);
          }
          rival_error += q4_0_error(wanted);
          EXPECT_NEAR(along / squares, 1, kBf16Rounding);  // quantization must not shrink a key
          std::vector<float> read(count);
          cpu::read_cached(tensor, scales, cache.codec, HalfType::kBf16, {0, row, 0}, read);
          ASSERT_EQ(read, found);
        }
        EXPECT_LT(error, 0.85 * rival_error);
      }
    }
  }
}

TEST_P(EveryBackend, Int4CacheKeepsZerosAndStaysFiniteOutOfRange) {
  constexpr int kDims = 64;
  std::vector<Bf16> rows;
  for (const float size : {0.0F, 1e-30F, 1e30F}) {
    for (int dim = 0; dim < kDims; ++dim) rows.push_back(to_bf16(dim == 5 ? size : 0));
  }
  const CacheLayout layout({{1, kDims, 0, false, CacheCodec::kInt4}}, kPageTokens, 1);
  std::vector<uint32_t> page = written(backend(), GetParam(), layout, kDims, rows);
  const PagedCache cache = layout.view(0, reinterpret_cast<std::byte*>(page.data()), nullptr);
  std::vector<float> wanted(kDims);
  EXPECT_EQ(decoded(cache.v, cache.v_scales, 0, kDims), wanted);
  EXPECT_EQ(decoded(cache.v, cache.v_scales, 1, kDims), wanted);
  wanted[5] = 120 * 4080;  // the largest code times the largest scale
  EXPECT_EQ(decoded(cache.v, cache.v_scales, 2, kDims), wanted);
}

TEST(Int4Cache, RefusesOtherHeadSizes) {
  const CacheWriteArgs args{.cache = {.codec = CacheCodec::kInt4}, .head_dim = 96};
  EXPECT_THAT([&] { cpu::write_attention_cache(args); },
              ::testing::ThrowsMessage<InvalidRequest>(::testing::HasSubstr("not 96")));
}

}  // namespace
}  // namespace ampflash::testing
