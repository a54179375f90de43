#include "kernels/cuda/attention/catalogue.cuh"

namespace ampflash::cuda::flash {

Kernel fp8_kernel(const AttentionArgs& args, int pairs) { return choose_kernel<Element::kFp8>(args, pairs); }

}  // namespace ampflash::cuda::flash
