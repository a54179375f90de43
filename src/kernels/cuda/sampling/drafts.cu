// A warp takes a sequence, a lane a draft.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/ptx.cuh"

namespace ampflash::cuda {
namespace {

static_assert(kMaxDepth < kWarpSize, "a lane past the drafts ends the count");

__global__ void place_drafts_kernel(PlaceDraftsArgs args) {
  const int index = static_cast<int>(threadIdx.x);
  if (index < args.depth) place_draft(args, static_cast<int>(blockIdx.x), index);
}

__global__ void accept_kernel(AcceptArgs args) {
  const bool right = draft_is_right(args, static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x));
  const int first_wrong = __ffs(static_cast<int>(__ballot_sync(kAllLanes, right ? 0 : 1))) - 1;
  if (threadIdx.x == 0) args.accepted[blockIdx.x] = first_wrong;
}

}  // namespace

void place_drafts(const PlaceDraftsArgs& args, const Queue& queue) {
  launch(place_drafts_kernel, dim3(args.sequences), kWarpSize, queue, args);
}

void accept(const AcceptArgs& args, const Queue& queue) {
  launch(accept_kernel, dim3(args.sequences), kWarpSize, queue, args);
}

}  // namespace ampflash::cuda
