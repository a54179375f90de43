// A decoding matmul for bf16 matrices with few outputs, such as Gated DeltaNet's gates. The stream-K kernel would give
// such a matrix to at most PartialSums::kMost blocks, and leave the other SMs idle.
#pragma once

#include "kernels/cuda/device.h"
#include "kernels/operations.h"

namespace ampflash::cuda {

// Whether narrow_linear() should take this matmul. The answer is the same for every row count of a round.
inline bool is_narrow(const LinearArgs& args) {
  const Matrix& weights = args.weights;
  return args.may_leave_partial_sums() && weights.part_count == 0 && weights.format.codec == Codec::kBf16 &&
         weights.outputs <= 256 && weights.inputs >= 1024;
}

PartialSums narrow_linear(const LinearArgs& args, const Queue& queue);

}  // namespace ampflash::cuda
