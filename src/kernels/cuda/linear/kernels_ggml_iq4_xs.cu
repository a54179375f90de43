#include "kernels/cuda/linear/ggml_catalogue.cuh"

namespace ampflash::cuda {

template void launch_ggml_kernel<false, kIq4Xs>(const LinearArgs&, const Launch&);

}  // namespace ampflash::cuda
