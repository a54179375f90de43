#include "backend/cards.h"

#include "kernels/cuda/device.h"

namespace ampflash {

int driver_cuda_version() {
  int version = 0;
  cuda::check(cudaDriverGetVersion(&version), "asking for the driver's version");
  return version;
}

std::vector<Card> cards() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice) return {};
  if (status != cudaSuccess) {
    throw Error(
        concat("found no usable NVIDIA driver; version 580 or newer is needed (", cudaGetErrorString(status), ")"));
  }
  std::vector<Card> found;
  for (int card = 0; card < count; ++card) {
    cudaDeviceProp properties{};
    cuda::check(cudaGetDeviceProperties(&properties, card), "describing a card");
    int memory_kilohertz = 0;
    cuda::check(cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, card), "describing a card");
    found.push_back({properties.name,
                     {properties.major, properties.minor},
                     static_cast<int64_t>(properties.totalGlobalMem),
                     properties.multiProcessorCount,
                     2 * 1e3 * memory_kilohertz * properties.memoryBusWidth / 8});
  }
  return found;
}

int64_t free_bytes(int card) {
  size_t free = 0;
  size_t total = 0;
  cuda::check(cudaSetDevice(card), concat("opening card ", card, ", which another program may have filled").c_str());
  cuda::check(cudaMemGetInfo(&free, &total), "reading a card's free memory");
  return static_cast<int64_t>(free);
}

}  // namespace ampflash
