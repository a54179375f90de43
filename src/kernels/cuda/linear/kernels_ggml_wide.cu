#include "kernels/cuda/linear/ggml_catalogue.cuh"

namespace ampflash::cuda {

template void launch_ggml<true>(const LinearArgs&, const Launch&);

}  // namespace ampflash::cuda
