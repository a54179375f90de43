#include "kernels/cuda/attention/catalogue.cuh"

namespace ampflash::cuda::flash {

Kernel int4_kernel(const AttentionArgs& args, int pairs) { return choose_kernel<Element::kInt4>(args, pairs); }

}  // namespace ampflash::cuda::flash
