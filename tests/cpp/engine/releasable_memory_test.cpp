#include "backend/releasable_memory.h"

#include <gmock/gmock.h>

#include "every_backend.h"

namespace ampflash::testing {
namespace {

// The host's virtual memory, with a limit on the bytes that are mapped at once.
struct LimitedMemory final : VirtualMemory {
  explicit LimitedMemory(size_t& free_bytes) : free_bytes(free_bytes) {}

  [[nodiscard]] size_t page_bytes() const override { return host->page_bytes(); }
  ByteRange reserve(size_t bytes) override { return host->reserve(bytes); }
  void unreserve(ByteRange range) noexcept override { host->unreserve(range); }
  bool map(ByteRange range) override {
    if (range.size() > free_bytes) return false;
    free_bytes -= range.size();
    return host->map(range);
  }
  void unmap(ByteRange range) noexcept override {
    free_bytes += range.size();
    host->unmap(range);
  }

  size_t& free_bytes;
  std::unique_ptr<VirtualMemory> host = host_virtual_memory();
};

TEST(ReleasableMemory, ReclaimsAllOrNothing) {
  constexpr size_t kMiB = 1 << 20;
  size_t free_bytes = 3 * kMiB;
  const auto memory = std::make_shared<ReleasableMemory>(std::make_unique<LimitedMemory>(free_bytes));
  Buffer first = memory->allocate(kMiB);
  const Buffer second = memory->allocate(2 * kMiB);
  EXPECT_THROW(memory->allocate(1), Error);
  *second = std::byte{7};

  memory->release();
  EXPECT_EQ(free_bytes, 3 * kMiB);
  free_bytes = 2 * kMiB;
  EXPECT_FALSE(memory->reclaim());
  EXPECT_EQ(free_bytes, 2 * kMiB);

  first.reset();
  EXPECT_TRUE(memory->reclaim());
  EXPECT_EQ(free_bytes, 0);
  EXPECT_EQ(*second, std::byte{0});
}

TEST(ReleasableMemory, ACardThatIsTooFullRefusesAndStaysUsable) {
  if (!has_card()) END_FOR_LACK_OF_A_CARD();
  const auto memory = std::make_shared<ReleasableMemory>(card_virtual_memory(0));
  EXPECT_THAT([&] { memory->allocate(size_t{1} << 39); },
              ::testing::ThrowsMessage<Error>(::testing::HasSubstr("too little memory")));
  const Buffer buffer = memory->allocate(1);
  memory->release();
  EXPECT_TRUE(memory->reclaim());
}

}  // namespace
}  // namespace ampflash::testing
