// CUDA's virtual memory calls exist only in the driver's library. They are looked up at run time, so that the engine
// also loads on a machine without a driver.
#include <cuda.h>

#include "backend/releasable_memory.h"
#include "kernels/cuda/device.h"

namespace ampflash {
namespace {

template <typename Function>
Function* driver_function(const char* name) {
  constexpr unsigned kAsOfCuda12 = 12000;
  void* function = nullptr;
  cuda::check(cudaGetDriverEntryPointByVersion(name, &function, kAsOfCuda12, cudaEnableDefault), "opening the driver");
  if (function == nullptr) throw Error(concat("sleep mode needs ", name, ", which this NVIDIA driver lacks"));
  return reinterpret_cast<Function*>(function);
}

// NOLINTNEXTLINE(bugprone-macro-parentheses): `name` is being declared
#define AMPFLASH_DRIVER_FUNCTION(name) decltype(&::name) name = driver_function<decltype(::name)>(#name)

struct Driver {
  AMPFLASH_DRIVER_FUNCTION(cuGetErrorString);
  AMPFLASH_DRIVER_FUNCTION(cuMemGetAllocationGranularity);
  AMPFLASH_DRIVER_FUNCTION(cuMemAddressReserve);
  AMPFLASH_DRIVER_FUNCTION(cuMemAddressFree);
  AMPFLASH_DRIVER_FUNCTION(cuMemCreate);
  AMPFLASH_DRIVER_FUNCTION(cuMemRelease);
  AMPFLASH_DRIVER_FUNCTION(cuMemMap);
  AMPFLASH_DRIVER_FUNCTION(cuMemUnmap);
  AMPFLASH_DRIVER_FUNCTION(cuMemSetAccess);

  void check(CUresult status, const char* action) const {
    if (status == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    cuGetErrorString(status, &reason);
    throw Error(concat("CUDA error while ", action, " for sleep mode: ", reason != nullptr ? reason : "unknown"));
  }
};

#undef AMPFLASH_DRIVER_FUNCTION

CUdeviceptr address_of(ByteRange range) { return reinterpret_cast<CUdeviceptr>(range.data()); }

class CardVirtualMemory final : public VirtualMemory {
 public:
  explicit CardVirtualMemory(int card) : card_(card) {
    kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    kind_.location.id = card;
    driver_.check(driver_.cuMemGetAllocationGranularity(&page_bytes_, &kind_, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
                  "asking for the card's page size");
  }

  [[nodiscard]] size_t page_bytes() const override { return page_bytes_; }

  ByteRange reserve(size_t bytes) override {
    CUdeviceptr address = 0;
    driver_.check(driver_.cuMemAddressReserve(&address, bytes, page_bytes_, 0, 0), "reserving addresses");
    return {reinterpret_cast<std::byte*>(address), bytes};  // NOLINT(performance-no-int-to-ptr)
  }
  void unreserve(ByteRange range) noexcept override { driver_.cuMemAddressFree(address_of(range), range.size()); }

  bool map(ByteRange range) override {
    CUmemGenericAllocationHandle memory = 0;
    CUresult status = driver_.cuMemCreate(&memory, range.size(), &kind_, 0);
    if (status == CUDA_SUCCESS) {
      status = driver_.cuMemMap(address_of(range), range.size(), 0, memory, 0);
      driver_.cuMemRelease(memory);  // the mapping keeps the memory, and unmapping then frees it
    }
    if (status == CUDA_SUCCESS) {
      const CUmemAccessDesc access{kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
      status = driver_.cuMemSetAccess(address_of(range), range.size(), &access, 1);
      if (status != CUDA_SUCCESS) driver_.cuMemUnmap(address_of(range), range.size());
    }
    if (status == CUDA_ERROR_OUT_OF_MEMORY) return false;
    driver_.check(status, "mapping memory");
    return true;
  }

  // Errors are ignored, since this runs in destructors. If the card has failed, the next CUDA call reports that again.
  void unmap(ByteRange range) noexcept override {
    cudaSetDevice(card_);
    cudaDeviceSynchronize();  // unlike cudaFree, cuMemUnmap might not wait for kernels that still use the memory
    driver_.cuMemUnmap(address_of(range), range.size());
  }

 private:
  Driver driver_;
  int card_;
  CUmemAllocationProp kind_{};
  size_t page_bytes_ = 0;
};

}  // namespace

std::unique_ptr<VirtualMemory> card_virtual_memory(int card) {
  cuda::check(cudaSetDevice(card), "opening a card");
  return std::make_unique<CardVirtualMemory>(card);
}

}  // namespace ampflash
