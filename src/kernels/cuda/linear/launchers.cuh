// Helpers for launching matmul kernels. The kernels are split by weight format into kernels_*.cu, so that a driver that
// must JIT-compile PTX compiles only the formats in use.
#pragma once

#include "kernels/cuda/linear/fused_kernel.cuh"

namespace ampflash::cuda {

inline constexpr int kTallRows = 128;

struct Launch {
  Signals* signals;
  float4* slots;
  Queue queue;
  const RopeArgs* rope;  // to apply after the last matmul, or null
  // A matmul that leaves split-K partial sums writes at least this many, padded with zeros. A matrix with several
  // Matrix::parts takes one launch for each, and all must write the same number.
  int partial_sums = 0;
};

// Narrows a matmul's arguments to at most `most` rows, from row `first` on.
LinearArgs rows_of(LinearArgs args, int first, int most);
WorkSplit split_of(const LinearArgs& args, int block_rows, int multiprocessors);
// Launches `where.rope`, unless it is null, as a kernel of its own.
void launch_rope(const Launch& where);
// Takes memory for a per-token int8 matmul's scales from the start of the queue's scratch buffer.
PerTokenScales take_per_token_scales(const LinearArgs& args, Queue& queue);

template <int kGroupSize, bool kMayHaveZeros = true>
void launch_int4(std::span<const MatmulCall> calls, const Launch& where);
template <Codec kCodec, int kGroupSize, bool kMayHaveZeros = false>
void launch_wide(std::span<const MatmulCall> calls, const Launch& where);
template <bool kWide>
void launch_ggml(const LinearArgs& args, const Launch& where);

}  // namespace ampflash::cuda
