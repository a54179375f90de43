#include "kernels/cuda/attention/specialized_kernel.cuh"

namespace ampflash::cuda::flash {

Kernel specialized_kernel(const AttentionArgs& args) {
  using enum Element;
  using specialized::kernel_for;
  const bool fp16_sums = args.shortcuts.fp16_value_sums;
  if (args.cache.codec == CacheCodec::kInt4) return fp16_sums ? kernel_for<kInt4, true>() : kernel_for<kInt4, false>();
  return fp16_sums ? kernel_for<kInt8, true>() : kernel_for<kInt8, false>();
}

}  // namespace ampflash::cuda::flash
