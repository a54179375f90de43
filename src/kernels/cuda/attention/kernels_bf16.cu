#include "kernels/cuda/attention/catalogue.cuh"

namespace ampflash::cuda::flash {

Kernel bf16_kernel(const AttentionArgs& args, int pairs) { return choose_kernel<Element::kBf16>(args, pairs); }

}  // namespace ampflash::cuda::flash
