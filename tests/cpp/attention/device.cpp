#include "device.h"

#include <array>
#include <cstdlib>

#include "../test_card.h"
#include "kernels/cpu/attention.h"
#include "kernels/cuda/attention/attention.h"

namespace ampflash::attention_test {

Device::Device(Place place) : place_(place) {
  if (!is_gpu()) return;
  queue_ = {cudaStreamPerThread, planned_multiprocessors()};
  if (place == Place::kGpu) {
    cuda::check(cudaDeviceGetAttribute(&queue_.multiprocessors, cudaDevAttrMultiProcessorCount, 0), "counting SMs");
  }
  const size_t bytes = cuda::attention_workspace_bytes(queue_.multiprocessors);
  // The workspace is large and slow to allocate, so all tests on a device share one.
  static std::array<void*, 3> workspaces{};
  void*& workspace = workspaces[static_cast<size_t>(place)];
  if (workspace == nullptr) cuda::check(cudaMalloc(&workspace, bytes), "allocating the workspace");
  workspace_ = {static_cast<std::byte*>(workspace), bytes};
}

void* Device::allocate(size_t bytes) {
  if (!is_gpu()) return allocations_.emplace_back(std::malloc(bytes), std::free).get();
  void* memory = nullptr;
  cuda::check(cudaMalloc(&memory, bytes), "allocating");
  return allocations_.emplace_back(memory, cudaFree).get();
}

void Device::copy(void* destination, const void* source, size_t bytes) const {
  if (bytes == 0) return;
  if (!is_gpu()) {
    std::memcpy(destination, source, bytes);
    return;
  }
  cuda::check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, queue_.stream), "copying");
  cuda::check(cudaStreamSynchronize(queue_.stream), "waiting for a copy");
}

void Device::attention(const AttentionArgs& args) {
  if (is_gpu()) {
    cuda::check(cudaMemsetAsync(workspace_.data(), 0xff, workspace_.size(), queue_.stream), "filling the workspace");
    cuda::attention(args, workspace_, queue_);
  } else {
    static ThreadPool threads(2);
    cpu::attention(args, threads);
  }
}

void Device::write_cache(const CacheWriteArgs& args) const {
  if (is_gpu()) {
    cuda::write_attention_cache(args, queue_);
  } else {
    cpu::write_attention_cache(args);
  }
}

void OnEveryDevice::SetUp() {
  int cards = 0;
  if (GetParam() != Place::kCpu && (cudaGetDeviceCount(&cards) != cudaSuccess || cards == 0)) report_no_card();
}

namespace {

std::string place_name(const testing::TestParamInfo<Place>& info) {
  return std::array{"Cpu", "Gpu", "GpuAs3090"}[info.index];
}

}  // namespace

INSTANTIATE_TEST_SUITE_P(Attention, OnEveryDevice,
                         testing::Values(Place::kCpu, Place::kGpu, Place::kGpuPlannedAsRtx3090), place_name);

}  // namespace ampflash::attention_test
