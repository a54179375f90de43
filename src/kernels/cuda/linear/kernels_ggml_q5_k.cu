#include "kernels/cuda/linear/ggml_catalogue.cuh"

namespace ampflash::cuda {

template void launch_ggml_kernel<false, kQ5K>(const LinearArgs&, const Launch&);

}  // namespace ampflash::cuda
