#pragma once

#include "kernels/cuda/device.h"

// Makes a switch that misses an enumerator a compile error in every .cu file. This needs a pragma because nvcc passes
// no warning flags to the host compiler. It has no effect on device-only code.
#pragma GCC diagnostic error "-Wswitch"

namespace ampflash::cuda {

// Launches a kernel with kSharedBytes of dynamic shared memory. More than an RTX 3090 allows is a compile error.
template <int kSharedBytes = 0, typename... Parameters>
void launch(void (*kernel)(Parameters...), dim3 blocks, int threads, const Queue& queue,
            const std::type_identity_t<Parameters>&... arguments) {
  static_assert(kSharedBytes <= kMaxSharedBytes, "an RTX 3090 gives a block 101,376 bytes of shared memory");
  if constexpr (kSharedBytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes),
          "reserving shared memory");
  }
  std::vector<cudaLaunchAttribute> attributes = launch_attributes(queue);
  const cudaLaunchConfig_t config{blocks,       dim3(threads),     kSharedBytes,
                                  queue.stream, attributes.data(), static_cast<unsigned>(attributes.size())};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace ampflash::cuda
