#include "kernels/cuda/device.h"

#include <algorithm>

namespace ampflash::cuda {

std::vector<cudaLaunchAttribute> launch_attributes(const Queue& queue) {
  std::vector<cudaLaunchAttribute> attributes;
  if (queue.cooperative) attributes.push_back({.id = cudaLaunchAttributeCooperative, .val = {.cooperative = 1}});
  if (queue.streamed.empty()) return attributes;
  int card = 0;
  int most_bytes = 0;
  check(cudaGetDevice(&card), "asking for the card");
  check(cudaDeviceGetAttribute(&most_bytes, cudaDevAttrMaxAccessPolicyWindowSize, card), "asking about the card");
  const cudaAccessPolicyWindow window{const_cast<std::byte*>(queue.streamed.data()),
                                      std::min<size_t>(queue.streamed.size(), most_bytes), 1,
                                      cudaAccessPropertyStreaming, cudaAccessPropertyStreaming};
  attributes.push_back({.id = cudaLaunchAttributeAccessPolicyWindow, .val = {.accessPolicyWindow = window}});
  return attributes;
}

}  // namespace ampflash::cuda
