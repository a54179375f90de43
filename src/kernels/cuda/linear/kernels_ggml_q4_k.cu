#include "kernels/cuda/linear/ggml_catalogue.cuh"

namespace ampflash::cuda {

template void launch_ggml_kernel<false, kQ4K>(const LinearArgs&, const Launch&);

}  // namespace ampflash::cuda
