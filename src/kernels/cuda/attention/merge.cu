// The kernel that merges the key splits' partial results, after the attention kernel has written them.
#include "kernels/cuda/attention/split_merger.cuh"
#include "kernels/cuda/launch.cuh"

namespace ampflash::cuda::flash {
namespace {

constexpr int kThreads = 256;

// How many dimensions of one query's output a warp merges. Its lanes form kTeams teams, which cover the same dimensions
// and divide the key splits among them.
template <int kTeams>
constexpr int kWarpDims = kMergeLaneDims * kWarpSize / kTeams;

template <HalfType kType, int kTeams, int kBatch>
__global__ void __launch_bounds__(kThreads, kBatch > 8 ? 2 : 4)
    merge_kernel(const __grid_constant__ Launch launch, const Divisor warps_per_pair) {
  const auto warp = static_cast<int>((blockIdx.z * kThreads + threadIdx.x) / kWarpSize);
  const int pair = warps_per_pair.divide(warp);
  const int dim = warps_per_pair.remainder(warp) * kWarpDims<kTeams> +
                  static_cast<int>(threadIdx.x % (kWarpSize / kTeams)) * kMergeLaneDims;
  // Warps past the last query and lanes past the head size are clamped to valid indices and load anyway, because a
  // branch to skip them would delay the loads.
  SplitMerger<kTeams, kBatch> merger(launch, kType, min(pair, launch.partials.pairs - 1),
                                     min(dim, launch.partials.dims - kMergeLaneDims));
  __syncwarp();  // stops the compiler from delaying the merger's loads until after QueryTile's loads below
  const QueryTile tile(launch);
  if (pair >= tile.pairs) return;
  merger.add_all();
  merger.store(tile.locate(launch, pair));
}

template <int kTeams, int kBatch>
void start_merge(const Launch& launch, int slots, const Queue& queue) {
  const Divisor warps_per_pair(ceil_div(launch.args.head_dim, kWarpDims<kTeams>));
  const dim3 grid(launch.args.kv_heads, slots,
                  ceil_div(launch.partials.pairs * warps_per_pair.value() * kWarpSize, kThreads));
  const auto kernel = launch.args.type == HalfType::kBf16 ? merge_kernel<HalfType::kBf16, kTeams, kBatch>
                                                          : merge_kernel<HalfType::kFp16, kTeams, kBatch>;
  cuda::launch(kernel, grid, kThreads, queue, launch, warps_per_pair);
}

}  // namespace

void merge_splits(const Launch& launch, int slots, const Queue& queue) {
  const int splits = launch.splits;
  const auto start = launch.merges_in_order ? (splits <= 4 ? start_merge<1, 4> : start_merge<1, kMergedInPlace>)
                     : splits <= 8          ? start_merge<4, 2>
                     : splits <= 12         ? start_merge<4, 3>
                     : splits <= 16         ? start_merge<4, 4>
                                            : start_merge<4, kMergedAtOnce / 4>;
  start(launch, slots, queue);
}

}  // namespace ampflash::cuda::flash
