#include "kernels/cuda/linear/ggml_catalogue.cuh"

namespace ampflash::cuda {

template void launch_ggml<false>(const LinearArgs&, const Launch&);

}  // namespace ampflash::cuda
