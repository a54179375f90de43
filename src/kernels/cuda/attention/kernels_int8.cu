#include "kernels/cuda/attention/catalogue.cuh"

namespace ampflash::cuda::flash {

Kernel int8_kernel(const AttentionArgs& args, int pairs) { return choose_kernel<Element::kInt8>(args, pairs); }

}  // namespace ampflash::cuda::flash
