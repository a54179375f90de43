// The matmul for bf16 matrices with few outputs (see narrow.h). A block computes one split-K partial sum of 8 outputs
// for 16 rows. Its warps divide the block's tiles along K among them, and load their mma operands straight from global
// memory, all at once, so the kernel takes about one round trip to memory.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/narrow.h"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kOutputs = 8;
constexpr int kRows = 16;
constexpr int kTileInputs = MatrixFormat{Codec::kBf16}.tile_inputs();
// How many tiles a warp loads in one iteration of the kernel's loop. A single iteration is enough for a matrix of up to
// 6,144 inputs: 8 split-K blocks * 8 warps * 3 tiles * 32 inputs.
constexpr int kTilesAtOnce = 3;

// A lane's mma operands for one tile: 8 consecutive inputs of activation rows r (`upper`) and r + 8 (`lower`), and one
// output's weights for those inputs. mma assigns inputs to lanes differently, but a dot product may take its inputs in
// any order on which both operands agree.
struct TileOperands {
  uint4 upper{};
  uint4 lower{};
  uint32_t weights[4]{};
};

__device__ __forceinline__ TileOperands load_tile(const LinearArgs& args, int step, int first_row, int first_output) {
  const int quad = static_cast<int>(threadIdx.x % kWarpSize / 4);
  const int quarter = static_cast<int>(threadIdx.x % 4);
  const int input = step * kTileInputs + 8 * quarter;
  TileOperands operands;
  if (input >= args.weights.inputs) return operands;
  const int64_t tile = int64_t{first_output / kStripOutputs} * ceil_div(args.weights.inputs, kTileInputs) + step;
  const auto* words = reinterpret_cast<const uint32_t*>(args.weights.tiles + tile * kTileCodeBytes);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    operands.weights[i] = __ldcs(words + (4 * quarter + i) * kStripOutputs + first_output % kStripOutputs + quad);
  const int row = first_row + quad;
  if (row < args.rows) operands.upper = load_as<uint4>(args.x + row * args.x_stride + input);
  if (row + 8 < args.rows) operands.lower = load_as<uint4>(args.x + (row + 8) * args.x_stride + input);
  return operands;
}

__global__ void __launch_bounds__(kWarps* kWarpSize) narrow_kernel(const __grid_constant__ LinearArgs args) {
  __shared__ float2 warp_sums[kWarps][2 * kWarpSize];  // [warp][4 * row + output / 2]
  const int warp = static_cast<int>(threadIdx.x / kWarpSize);
  const int first_output = static_cast<int>(blockIdx.x) * kOutputs;
  const int partial_sum = static_cast<int>(blockIdx.y);
  const int first_row = static_cast<int>(blockIdx.z) * kRows;

  constexpr int kStride = kWarps * PartialSums::kMost;
  float sums[4]{};
  for (int step = warp * PartialSums::kMost + partial_sum; step * kTileInputs < args.weights.inputs;
       step += kTilesAtOnce * kStride) {
    TileOperands tiles[kTilesAtOnce];
#pragma unroll
    for (int i = 0; i < kTilesAtOnce; ++i) tiles[i] = load_tile(args, step + i * kStride, first_row, first_output);
#pragma unroll
    for (const auto& [upper, lower, weights] : tiles) {
      mma_half<true>(sums, {upper.x, lower.x, upper.y, lower.y}, weights[0], weights[1]);
      mma_half<true>(sums, {upper.z, lower.z, upper.w, lower.w}, weights[2], weights[3]);
    }
  }
  warp_sums[warp][threadIdx.x % kWarpSize] = {sums[0], sums[1]};
  warp_sums[warp][kWarpSize + threadIdx.x % kWarpSize] = {sums[2], sums[3]};
  __syncthreads();

  const int row = first_row + static_cast<int>(threadIdx.x / 4);
  if (threadIdx.x >= 2 * kWarpSize || row >= args.rows) return;
  float2 total{};
#pragma unroll
  for (const auto& own : warp_sums) total = {total.x + own[threadIdx.x].x, total.y + own[threadIdx.x].y};
  store_as(static_cast<Bf16*>(args.out) + partial_sum * args.partial_sum_stride + row * args.out_stride + first_output +
               2 * (threadIdx.x % 4),
           narrow_pair(total.x, total.y));
}

}  // namespace

PartialSums narrow_linear(const LinearArgs& args, const Queue& queue) {
  const dim3 blocks(args.weights.outputs / kOutputs, PartialSums::kMost, ceil_div(args.rows, kRows));
  launch(narrow_kernel, blocks, kWarps * kWarpSize, queue, args);
  return {PartialSums::kMost, args.partial_sum_stride};
}

}  // namespace ampflash::cuda
