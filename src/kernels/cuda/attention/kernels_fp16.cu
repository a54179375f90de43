#include "kernels/cuda/attention/catalogue.cuh"

namespace ampflash::cuda::flash {

Kernel fp16_kernel(const AttentionArgs& args, int pairs) { return choose_kernel<Element::kFp16>(args, pairs); }

}  // namespace ampflash::cuda::flash
