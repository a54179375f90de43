#include "core/numbers.h"
#include "device.h"

namespace ampflash::attention_test {
namespace {

// Writes the last slot of the last page, so that a sanitizer sees any overrun. tests/python checks the quantization.
TEST_P(OnEveryDevice, EveryKernelThatWritesStaysInItsSlot) {
  constexpr int kDims = 72;
  constexpr int kSlots = 32;
  constexpr int64_t kPageStride = 16 * kDims;
  std::vector<Bf16> rows(2 * kDims, to_bf16(1));
  std::vector<int8_t> wanted(kSlots * kDims);
  for (int dim = 0; dim < kDims; ++dim) {
    rows[kDims + dim] = to_bf16(static_cast<float>(2 * (dim - 127)));
    wanted[(kSlots - 1) * kDims + dim] = static_cast<int8_t>(dim - 127);
  }
  Device device(GetParam());
  const auto bytes = [&] { return PagedTensor{device.upload(std::vector<int8_t>(wanted.size())), kPageStride, kDims}; };
  const auto scales = [&] { return PagedScales{device.upload(std::vector<float>(kSlots)), 16, 1}; };
  const PagedCache cache{bytes(), bytes(), {.page_tokens = 16}, false, CacheCodec::kInt8, scales(), scales()};
  device.write_cache({.k = device.upload(rows),
                      .v = device.upload(rows),
                      .k_row_stride = kDims,
                      .v_row_stride = kDims,
                      .slots = device.upload<int64_t>({-1, kSlots - 1}),
                      .cache = cache,
                      .rows = 2,
                      .kv_heads = 1,
                      .head_dim = kDims});
  EXPECT_EQ(device.download<int8_t>(cache.k.data, wanted.size()), wanted);
  EXPECT_EQ(device.download<int8_t>(cache.v.data, wanted.size()), wanted);
  std::vector<float> wanted_scales(kSlots);
  wanted_scales.back() = 2;
  EXPECT_EQ(device.download<float>(cache.k_scales.data, kSlots), wanted_scales);
  EXPECT_EQ(device.download<float>(cache.v_scales.data, kSlots), wanted_scales);
}

}  // namespace
}  // namespace ampflash::attention_test
