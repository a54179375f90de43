#include "kernels/cuda/operations.h"

namespace ampflash::cuda {

void experts(const ExpertsArgs& /*args*/, const Queue& /*queue*/) { throw Error("experts do not run on a card yet"); }

}  // namespace ampflash::cuda
