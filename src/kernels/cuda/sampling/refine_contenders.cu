// Step 2 of making an int4 LM head's approximate logits precise. kernels/refinement.h gives the method. Step 1 has
// found each row's floor, a lower bound on its k-th highest logit.
// - contenders_kernel lists the tokens whose corrected logits could reach the floor, in one list for every 16 rows.
// - refine_kernel corrects the listed tokens' logits, as a small GEMM.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/tile_matmul.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sampling/refine_batch.cuh"

namespace ampflash::cuda {
namespace refine {
namespace {

static_assert(kBatchRows == 2 * kTileRows);
constexpr int kSplits = 4;  // split-K: this many warps divide a token's dot product among them
constexpr int kRefinedTokens = 2 * kWarpOutputs;
constexpr int kRefineThreads = kRefinedTokens / kWarpOutputs * kSplits * kWarpSize;

struct alignas(8) ListedToken {
  TokenId token;
  uint32_t rows;  // bit r is set if row r of the Batch needs this token's logit corrected
};

struct Workspace {
  Batch* batches;
  ListedToken* contenders;  // [batches][coarse.outputs]
};

// One warp computes the error bounds (RoughError) of 32 tokens' logits for 16 rows. A bound needs two sums over the
// quantization groups: of scale * dither, and of scale^2 * squares. `scale` is the token's, and the other factors are
// the row's GroupMoments, so each sum is a matmul.
class ErrorMatmul {
 public:
  __device__ ErrorMatmul(const RefineArgs& args, const Batch& batch) {
    constexpr int kSteps = kMaxGroups / 16;
    constexpr int kTileBytes = rounded_format(Codec::kInt4).tile_bytes();
    const int groups = args.remainders.groups();
    const Lane lane;
    const std::byte* first = args.coarse.tile(static_cast<int>(blockIdx.x), 0) + kTileCodeBytes +
                             sizeof(Bf16) * (threadIdx.x / kWarpSize * kWarpOutputs + 4 * lane.line);
    // Each mma step covers 16 quantization groups. A lane loads four tokens' scales for four of those groups.
    Pack<uint32_t, 2> scales[kSteps][4];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int group = i / 4 * 16 + 4 * lane.quarter + i % 4;
      scales[i / 4][i % 4] = {};
      if (group < groups) scales[i / 4][i % 4] = load_as<Pack<uint32_t, 2>>(first + group * kTileBytes);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (16 * step < groups) add_step(batch, 16 * step + 4 * lane.quarter, scales[step]);
    }
  }

  // The error bound of one logit. Its row is Lane::line + 8 * `half` among the 16 rows. Among the warp's 32 tokens, its
  // token is 8 * Lane::quarter + `token`.
  [[nodiscard]] __device__ RoughError error(int half, int token) const {
    RoughError error;
    error.add_group(1, {dither_[token % 4][2 * half + token / 4], squares_[token % 4][2 * half + token / 4]});
    return error;
  }

 private:
  __device__ __forceinline__ void add_step(const Batch& batch, int first_group, const Pack<uint32_t, 2> (&scales)[4]) {
    uint32_t moments[kMoments][4];
#pragma unroll
    for (int i = 0; i < 2 * kMoments; ++i) {
      const auto four = load_as<uint2>(&batch.moments[i / 2][Lane().line + i % 2 * kTileRows][first_group]);
      moments[i / 2][i % 2] = four.x;
      moments[i / 2][i % 2 + 2] = four.y;
    }
#pragma unroll
    for (int token = 0; token < 4; ++token) {
      const uint32_t halves = token % 2 == 0 ? 0x5410 : 0x7632;
      const uint32_t low = __byte_perm(scales[0].at[token / 2], scales[1].at[token / 2], halves);
      const uint32_t high = __byte_perm(scales[2].at[token / 2], scales[3].at[token / 2], halves);
      mma_half<true>(dither_[token], moments[kDither], low, high);
      mma_half<true>(dither_[token], moments[kDitherRest], low, high);
      mma_half<true>(squares_[token], moments[kSquares], multiply_add_pairs(low, low, 0),
                     multiply_add_pairs(high, high, 0));
    }
  }

  float dither_[4][4] = {};
  float squares_[4][4] = {};
};

// Appends each thread's token to `list`, if some row needs that token's logit corrected. The whole block must call it.
__device__ void append(ListedToken own, Batch& batch, ListedToken* list) {
  __shared__ int counts[kStripThreads / kWarpSize];
  __shared__ int first;
  const uint32_t needed = __ballot_sync(kAllLanes, own.rows != 0 ? 1 : 0);
  const unsigned warp = threadIdx.x / kWarpSize;
  const unsigned lane = threadIdx.x % kWarpSize;
  if (lane == 0) counts[warp] = __popc(needed);
  const int total = __syncthreads_count(own.rows != 0 ? 1 : 0);
  if (total == 0) return;
  if (threadIdx.x == 0) first = atomicAdd(&batch.contender_count, total);
  __syncthreads();
  int index = first + __popc(needed & ((1U << lane) - 1));
  for (unsigned earlier = 0; earlier < warp; ++earlier) index += counts[earlier];
  if (own.rows != 0) list[index] = own;
}

// Lists the tokens whose logits need correcting: those that could be in a row's top k. A block takes 128 tokens.
__global__ void __launch_bounds__(kStripThreads, 4)
    contenders_kernel(const __grid_constant__ RefineArgs args, Workspace workspace) {
  Batch& batch = workspace.batches[blockIdx.y];
  const int first_row = static_cast<int>(blockIdx.y) * kBatchRows;
  const int rows = min(kBatchRows, args.rows - first_row);
  const auto token = static_cast<TokenId>(blockIdx.x * kStripOutputs + threadIdx.x);
  const int place = token % kWarpSize;
  const Lane lane;
  Pack<float, 8> rough[2];
  float floors[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = min(lane.line + half * kTileRows, rows - 1);
    const float* logits = args.logits + int64_t{first_row + row} * args.coarse.outputs;
    rough[half] = load_as<Pack<float, 8>>(logits + token - place + 8 * lane.quarter);
    floors[half] = batch.floors[row];
  }
  const ErrorMatmul errors(args, batch);
  uint32_t reached = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i)
    reached |= errors.error(i / 8, i % 8).may_reach(rough[i / 8].at[i % 8], floors[i / 8]) ? 1U << i : 0;

  // Each lane takes one token, and gathers the bit mask of the rows that need its logit corrected.
  ListedToken own{token, 0};
#pragma unroll
  for (int line = 0; line < kTileRows; ++line)
    own.rows |= (__shfl_sync(kAllLanes, reached, 4 * line + place / 8) >> place % 8 & 0x101U) << line;
  own.rows &= token < args.tokens ? (1U << rows) - 1 : 0;
  append(own, batch, workspace.contenders + int64_t{blockIdx.y} * args.coarse.outputs);
}

// Converts the low four bits of each half of `codes` to code - 8 in bf16. ORing a code into the mantissa of 128 gives
// 128 + code, from which 136 is subtracted. With the matmul's int4_bf16_pair() instead, refine_kernel spills registers.
__device__ __forceinline__ uint32_t int4_levels(uint32_t codes) {
  return add_pairs(mask_into(codes, 0x000f000fU, 0x43004300U), 0xc308c308U);
}

// A small GEMM that corrects logits: one warp multiplies 16 rows of activations by the remainders (quantization error)
// of 32 listed tokens, straight from global memory. A result does not depend on the other tokens or rows.
class RemainderMatmul {
 public:
  using Partials = float[kSplits][kBatchRows][kWarpSize];

  __device__ RemainderMatmul(const RefineArgs& args, const Batch& batch, const ListedToken* list, int count)
      : args_(args), batch_(batch), list_(list), count_(count), first_row_(static_cast<int>(blockIdx.y) * kBatchRows) {
#pragma unroll
    for (int i = 0; i < 4; ++i) tokens_[i] = contender(i).token;
  }

  __device__ __forceinline__ void add_group(int group) {
    const Remainders& remainders = args_.remainders;
    const int first_word = group * kTileWordRows + 4 * lane_.quarter;
    Pack<uint32_t, 4> codes[4];
    float scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      codes[i] = load_as<Pack<uint32_t, 4>>(remainders.words(tokens_[i]) + first_word);
      scales[i] = to_float(remainders.scale(tokens_[i], group));
    }
    TileSums unscaled[2];
#pragma unroll
    for (int tile = 0; tile < 2; ++tile) {
      const auto offsets = load_as<Pack<float, 2>>(&batch_.offsets[group][row_of(2 * tile)]);
#pragma unroll
      for (int i = 0; i < 8; ++i) unscaled[tile].of(i / 2, i % 2) = -offsets.at[i % 2];
    }
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      SlabWeights weights;
#pragma unroll
      for (int i = 0; i < 16; ++i)
        weights.pairs[i / 4][i % 4] = int4_levels(codes[i / 4].at[word] >> code_shift(4, i % 4 * 2));
      const int input = 8 * (first_word + word);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) {
        const int64_t row = min(first_row_ + tile * kTileRows + lane_.line, args_.rows - 1);
        multiply_slab(unscaled[tile], weights,
                      input < remainders.inputs ? load_as<uint4>(args_.x + row * remainders.inputs + input) : uint4{});
      }
    }
#pragma unroll
    for (int i = 0; i < 16; ++i) sums_[i] += unscaled[i / 8].of(i % 4, i / 4 % 2) * scales[i % 4];
  }

  // Adds up the four warps' split-K partial sums, and adds the totals to the logits.
  __device__ __forceinline__ void store(Partials& partials, int split) const {
    static_assert(kSplits == 4);
    const unsigned lane = threadIdx.x % kWarpSize;
    __syncthreads();  // other warps may still be reading `partials`
#pragma unroll
    for (int i = 0; i < 16; ++i) partials[split][i][lane] = sums_[i];
    __syncthreads();
    float* logits = args_.logits + int64_t{first_row_ + row_of(split)} * args_.coarse.outputs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float total = 0;
#pragma unroll
      for (const auto& of_split : partials) total += of_split[4 * split + i][lane];
      if ((contender(i).rows >> row_of(split) & 1U) != 0) logits[tokens_[i]] += total;
    }
  }

 private:
  [[nodiscard]] __device__ ListedToken contender(int index) const {
    return lane_.line + 8 * index < count_ ? list_[lane_.line + 8 * index] : ListedToken{};
  }
  // A lane accumulates four of the 16 rows. Returns the `index`-th of those four.
  [[nodiscard]] __device__ int row_of(int index) const { return index / 2 * kTileRows + 2 * lane_.quarter + index % 2; }

  const RefineArgs& args_;
  const Batch& batch_;
  const ListedToken* list_;
  int count_;
  Lane lane_;
  int first_row_;
  TokenId tokens_[4];
  float sums_[16] = {};  // [the lane's row][the lane's token]
};

__global__ void __launch_bounds__(kRefineThreads, 2)
    refine_kernel(const __grid_constant__ RefineArgs args, Workspace workspace) {
  __shared__ RemainderMatmul::Partials partials[kRefinedTokens / kWarpOutputs];
  const Batch& batch = workspace.batches[blockIdx.y];
  const ListedToken* list = workspace.contenders + int64_t{blockIdx.y} * args.coarse.outputs;
  const int count = batch.contender_count;
  const auto warp = static_cast<int>(threadIdx.x / kWarpSize);
  for (auto first = static_cast<int>(blockIdx.x * kRefinedTokens); first < count;
       first += static_cast<int>(gridDim.x * kRefinedTokens)) {
    const int own = first + warp / kSplits * kWarpOutputs;
    RemainderMatmul matmul(args, batch, list + own, count - own);
#pragma unroll 2
    for (int group = warp % kSplits; group < args.remainders.groups(); group += kSplits) matmul.add_group(group);
    matmul.store(partials[warp / kSplits], warp % kSplits);
  }
}

}  // namespace
}  // namespace refine

size_t refine_workspace_bytes(int rows, int vocab_size) {
  return ceil_div(rows, refine::kBatchRows) *
         (sizeof(refine::Batch) + sizeof(refine::ListedToken) * round_up(vocab_size, kStripOutputs));
}

void refine_logits(const RefineArgs& args, const Queue& queue) {
  using namespace refine;
  if (args.tokens == 0) return;
  const int batch_count = ceil_div(args.rows, kBatchRows);
  auto* batches = reinterpret_cast<Batch*>(queue.scratch.data());
  run_seeds(args, batches, queue);
  if (args.settings == nullptr) return;
  const Workspace workspace{batches, reinterpret_cast<ListedToken*>(batches + batch_count)};
  launch(contenders_kernel, dim3(ceil_div(args.tokens, kStripOutputs), batch_count), kStripThreads, queue, args,
         workspace);
  launch(refine_kernel, dim3(2 * queue.multiprocessors, batch_count), kRefineThreads, queue, args, workspace);
}

}  // namespace ampflash::cuda
