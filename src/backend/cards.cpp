#include "backend/cards.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "kernels/cuda/device.h"

namespace ampflash {
namespace {

bool emulates_rtx_3090() {
  const char* variable = std::getenv("AMPFLASH_EMULATE_RTX_3090");
  const std::string_view value = variable != nullptr ? variable : "";
  if (value.empty() || value == "0" || value == "1") return value == "1";
  throw Error(concat("AMPFLASH_EMULATE_RTX_3090 must be 0 or 1, not ", value));
}

}  // namespace

Card limited_to_rtx_3090(Card card) {
  card.name += " limited to an RTX 3090";
  card.total_bytes = std::min(card.total_bytes, kRtx3090Bytes);
  card.multiprocessors = std::min(card.multiprocessors, kRtx3090Multiprocessors);
  return card;
}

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
    // A card that drives a display has a time limit on kernels, so that limit is used to detect a display.
    int has_watchdog = 0;
    cuda::check(cudaDeviceGetAttribute(&has_watchdog, cudaDevAttrKernelExecTimeout, card), "describing a card");
    found.push_back({properties.name,
                     {properties.major, properties.minor},
                     static_cast<int64_t>(properties.totalGlobalMem),
                     properties.multiProcessorCount,
                     2 * 1e3 * memory_kilohertz * properties.memoryBusWidth / 8,
                     has_watchdog != 0});
  }
  if (emulates_rtx_3090()) std::ranges::transform(found, found.begin(), limited_to_rtx_3090);
  return found;
}

std::string pci_address(int card) {
  std::array<char, 32> address{};
  cuda::check(cudaDeviceGetPCIBusId(address.data(), address.size(), card), "reading a card's PCI address");
  return address.data();
}

int64_t free_bytes(int card) {
  size_t free = 0;
  size_t total = 0;
  cuda::check(cudaSetDevice(card), concat("opening card ", card, ", which another program may have filled").c_str());
  cuda::check(cudaMemGetInfo(&free, &total), "reading a card's free memory");
  const int64_t hidden = emulates_rtx_3090() ? std::max<int64_t>(0, static_cast<int64_t>(total) - kRtx3090Bytes) : 0;
  return std::max<int64_t>(0, static_cast<int64_t>(free) - hidden);
}

}  // namespace ampflash
