// Makes an int4 LM head's approximate logits precise where sampling needs it. kernels/refinement.h gives the method.
// - peaks_kernel finds the highest logit of each class (token id modulo kTokenClasses).
// - seeds_kernel corrects the highest logits (the seeds), and derives from them a lower bound (the floor) on each row's
//   k-th highest logit. A drafter stops here.
// - contenders_kernel lists the tokens whose corrected logits could reach the floor, in one list for every 16 rows.
// - refine_kernel corrects the listed tokens' logits, as a small GEMM.
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/linear/tile_matmul.cuh"
#include "kernels/cuda/operations.h"
#include "kernels/cuda/sampling/selection.cuh"

namespace ampflash::cuda {
namespace {

constexpr int kPeakThreads = 128;
constexpr int kSeedThreads = 1024;
constexpr int kBlockClasses = 512;
constexpr int kSeedBlocks = kTokenClasses / kBlockClasses;
constexpr int kMaxSeeds = seeds_for(kMaxRefinedTopK);
constexpr int kMaxGroups = kMaxHiddenSize / Remainders::kGroupSize;
constexpr int kBatchRows = 2 * kTileRows;
constexpr int kSplits = 4;  // split-K: this many warps divide a token's dot product among them
constexpr int kRefinedTokens = 2 * kWarpOutputs;
constexpr int kRefineThreads = kRefinedTokens / kWarpOutputs * kSplits * kWarpSize;

struct alignas(8) Contender {
  TokenId token;
  uint32_t rows;  // bit r is set if row r of the Batch needs this token's logit corrected
};

// The sums over the LM head's input that the error bound needs (GroupMoments), stored as bf16 mma operands. For
// precision, GroupMoments::dither takes two bf16 values: its rounded value (kDither) and the rest (kDitherRest).
enum Moment : uint8_t { kDither, kDitherRest, kSquares, kMoments };

// The scratch memory of kBatchRows consecutive rows.
struct alignas(256) Batch {
  float peaks[kBatchRows][kTokenClasses];
  Bf16 moments[kMoments][kBatchRows][kMaxGroups];
  // Each quantization group's sum of (dither - 8) * x. A remainder is (code - dither), but what the kernels multiply x
  // by is (code - 8), so they subtract this sum.
  float offsets[kMaxGroups][kBatchRows];
  float seeds[kBatchRows][kMaxSeeds];  // the highest refined logit of each class that has seeds
  int seed_counts[kBatchRows];
  int finished_blocks[kBatchRows];
  float floors[kBatchRows];
  int contender_count;
};

struct Workspace {
  Batch* batches;
  Contender* contenders;  // [batches][coarse.outputs]
};

// Computes the sums over the LM head's input that the error bound needs. Each warp takes one quantization group.
__device__ void sum_group(const RefineArgs& args, int row, Batch& batch) {
  constexpr int kLaneInputs = Remainders::kGroupSize / kWarpSize;
  static_assert(kMaxGroups <= kTokenClasses / kWarpSize);
  const auto thread = static_cast<int>(blockIdx.x * kPeakThreads + threadIdx.x);
  const int group = thread / kWarpSize;
  if (group >= kMaxGroups) return;
  GroupMoments own;
  float offset = 0;
#pragma unroll
  for (int i = 0; i < kLaneInputs; ++i) {
    const int input = kLaneInputs * thread + i;
    const int inputs = args.remainders.inputs;
    const float x = input < inputs ? to_float(args.x[int64_t{row} * inputs + input]) : 0;
    const auto dither = static_cast<float>(Remainders::dither(input));
    own.dither += (dither - RoughError::kMeanLowBits) * x;
    own.squares += x * x;
    offset += (dither - kSymmetricInt4Zero) * x;
  }
  own = {warp_reduce(own.dither, Sum{}), warp_reduce(own.squares, Sum{})};
  offset = warp_reduce(offset, Sum{});
  if (thread % kWarpSize != 0) return;
  const auto store = [&](Moment moment, float value) {
    const Bf16 rounded{static_cast<uint16_t>(narrow_pair(value, 0))};
    return to_float(batch.moments[moment][row % kBatchRows][group] = rounded);
  };
  const float dither = own.dither / Remainders::kLowLevels;
  store(kDitherRest, dither - store(kDither, dither));
  // Multiply the sum by 1 + 2^-6, so that the error bound stays an upper bound after rounding to bf16.
  store(kSquares, own.squares * ((1 + 0x1p-6F) / (Remainders::kLowLevels * Remainders::kLowLevels)));
  batch.offsets[group][row % kBatchRows] = offset;
}

__global__ void __launch_bounds__(kPeakThreads) peaks_kernel(const __grid_constant__ RefineArgs args, Batch* batches) {
  constexpr int kAtOnce = 32;
  const auto row = static_cast<int>(blockIdx.y);
  const int place = row % kBatchRows;
  Batch& batch = batches[row / kBatchRows];
  const auto own_class = static_cast<int>(blockIdx.x * kPeakThreads + threadIdx.x);
  const float* logits = args.logits + int64_t{row} * args.coarse.outputs;
  float peak = -INFINITY;
  for (TokenId first = own_class; first < args.tokens; first += kAtOnce * kTokenClasses) {
    float values[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const TokenId token = first + i * kTokenClasses;
      values[i] = token < args.tokens ? logits[token] : -INFINITY;
    }
#pragma unroll
    for (const float value : values) peak = fmaxf(peak, value);
  }
  batch.peaks[place][own_class] = peak;
  sum_group(args, row, batch);
  if (own_class != 0) return;
  batch.seed_counts[place] = batch.finished_blocks[place] = 0;
  batch.floors[place] = -INFINITY;
  if (place == 0) batch.contender_count = 0;
}

__device__ float seed_threshold(const float* peaks, int classes) {
  constexpr int kOwn = kTokenClasses / kSeedThreads;
  const auto own = load_as<Pack<float, kOwn>>(peaks + threadIdx.x * kOwn);
  const auto visit = [&](const auto& callback) {
#pragma unroll
    for (const float peak : own.at) callback(peak, 0);
  };
  return kth_highest(visit, classes + 1);
}

// Returns the correction to one token's logit: its remainders (quantization error) times `x`. A whole warp computes it.
__device__ float correction_of(const Remainders& remainders, TokenId token, const uint4* x, const float* offsets) {
  constexpr int kAtOnce = 11;  // words that a lane loads together; two passes cover Gemma-4-31B's hidden size
  const int words = remainders.inputs / 8;
  float total = 0;
  for (auto first = static_cast<int>(threadIdx.x % kWarpSize); first < words; first += kAtOnce * kWarpSize) {
    const auto word_at = [&](int i) { return min(first + i * kWarpSize, words - 1); };
    uint32_t codes[kAtOnce];
    Bf16 scales[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      codes[i] = remainders.words(token)[word_at(i)];
      scales[i] = remainders.scale(token, word_at(i) / kTileWordRows);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const auto pairs = load_as<Pack<uint32_t, 4>>(x + word_at(i));
      float sum = first % kTileWordRows == 0 ? -offsets[word_at(i) / kTileWordRows] : 0;
#pragma unroll
      for (int input = 0; input < 8; ++input) {
        const float2 inputs = widen_pair(pairs.at[input / 2]);
        sum += Remainders::int4_level(codes[i] >> code_shift(4, input)) * (input % 2 == 0 ? inputs.x : inputs.y);
      }
      if (first + i * kWarpSize < words) total += sum * to_float(scales[i]);
    }
  }
  return warp_reduce(total, Sum{});
}

// Sets the row's floor, a lower bound on its k-th highest logit, from the logits corrected so far. All of the row's
// blocks call it, and the last one to arrive computes the floor.
__device__ void set_floor(const RefineArgs& args, int row, Batch& batch) {
  __shared__ bool is_last;
  __shared__ Ranked seeds[kMaxSeeds];
  const int place = row % kBatchRows;
  const auto thread = static_cast<int>(threadIdx.x);
  __threadfence();
  __syncthreads();
  if (thread == 0) is_last = atomicAdd(&batch.finished_blocks[place], 1) == kSeedBlocks - 1;
  __syncthreads();
  if (!is_last) return;
  __threadfence();
  const int count = __ldcg(&batch.seed_counts[place]);
  const float own = thread < count ? __ldcg(&batch.seeds[place][thread]) : 0;
  if (thread < count) seeds[thread] = rank(own, thread);
  __syncthreads();
  if (thread >= count) return;
  int better = 0;
  for (int other = 0; other < count; ++other) better += seeds[other] > seeds[thread] ? 1 : 0;
  if (better == args.top_k(row) - 1) batch.floors[place] = args.floor_under(own);
}

__global__ void __launch_bounds__(kSeedThreads) seeds_kernel(const __grid_constant__ RefineArgs args, Batch* batches) {
  __shared__ uint4 x[kMaxHiddenSize / 8];
  __shared__ float offsets[kMaxGroups];
  __shared__ int classes[kBlockClasses];  // this block's token classes with a logit to correct
  __shared__ int class_count;
  const auto row = static_cast<int>(blockIdx.y);
  const bool drafts = args.settings == nullptr;
  if (!drafts && args.top_k(row) == 0) return;
  const int place = row % kBatchRows;
  Batch& batch = batches[row / kBatchRows];
  const auto thread = static_cast<int>(threadIdx.x);
  if (thread < args.remainders.inputs / 8)
    x[thread] = load_as<uint4>(args.x + int64_t{row} * args.remainders.inputs + int64_t{8} * thread);
  if (thread < args.remainders.groups()) offsets[thread] = batch.offsets[thread][place];
  if (thread == 0) class_count = 0;
  const float threshold = seed_threshold(batch.peaks[place], args.seeds(row));
  // Likely tokens tend to have low ids. Giving neighbouring classes to different blocks spreads those tokens evenly.
  const int own_class = thread * kSeedBlocks + static_cast<int>(blockIdx.x);
  if (thread < kBlockClasses && batch.peaks[place][own_class] > threshold)
    classes[atomicAdd(&class_count, 1)] = own_class;
  __syncthreads();

  float* logits = args.logits + int64_t{row} * args.coarse.outputs;
  const int lane = thread % kWarpSize;
  for (int index = thread / kWarpSize; index < class_count; index += kSeedThreads / kWarpSize) {
    float best = -INFINITY;
    for (TokenId first = classes[index]; first < args.tokens; first += kWarpSize * kTokenClasses) {
      const TokenId own = first + lane * kTokenClasses;
      const float logit = own < args.tokens ? logits[own] : -INFINITY;
      for (uint32_t live = __ballot_sync(kAllLanes, logit > threshold ? 1 : 0); live != 0; live &= live - 1) {
        const int holder = __ffs(static_cast<int>(live)) - 1;
        const float refined = logit + correction_of(args.remainders, first + holder * kTokenClasses, x, offsets);
        if (lane == holder) best = fmaxf(best, refined);
        if (lane == holder && drafts) logits[own] = refined;
      }
    }
    best = warp_reduce(best, Max{});
    if (lane == 0 && !drafts) batch.seeds[place][atomicAdd(&batch.seed_counts[place], 1)] = best;
  }
  if (!drafts) set_floor(args, row, batch);
}

// Computes the error bounds of 32 tokens' logits for 16 rows, as one warp's matmul of the rows' per-group input sums
// with the tokens' per-group scales.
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
__device__ void append(Contender own, Batch& batch, Contender* list) {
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
  Contender own{token, 0};
#pragma unroll
  for (int line = 0; line < kTileRows; ++line)
    own.rows |= (__shfl_sync(kAllLanes, reached, 4 * line + place / 8) >> place % 8 & 0x101U) << line;
  own.rows &= token < args.tokens ? (1U << rows) - 1 : 0;
  append(own, batch, workspace.contenders + int64_t{blockIdx.y} * args.coarse.outputs);
}

// A small GEMM that corrects logits: one warp multiplies 16 rows of activations by the remainders (quantization error)
// of 32 listed tokens, straight from global memory. A result does not depend on the other tokens or rows.
class RemainderMatmul {
 public:
  using Partials = float[kSplits][kBatchRows][kWarpSize];

  __device__ RemainderMatmul(const RefineArgs& args, const Batch& batch, const Contender* list, int count)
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
      for (int i = 0; i < 16; ++i) {
        // OR-ing a 4-bit code into the mantissa of bf16 128 gives 128 + code. Subtracting 136 leaves code - 8.
        const uint32_t two = codes[i / 4].at[word] >> code_shift(4, i % 4 * 2);
        weights.pairs[i / 4][i % 4] = add_pairs(mask_into(two, 0x000f000fU, 0x43004300U), 0xc308c308U);
      }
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
  [[nodiscard]] __device__ Contender contender(int index) const {
    return lane_.line + 8 * index < count_ ? list_[lane_.line + 8 * index] : Contender{};
  }
  // A lane accumulates four of the 16 rows. Returns the `index`-th of those four.
  [[nodiscard]] __device__ int row_of(int index) const { return index / 2 * kTileRows + 2 * lane_.quarter + index % 2; }

  const RefineArgs& args_;
  const Batch& batch_;
  const Contender* list_;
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
  const Contender* list = workspace.contenders + int64_t{blockIdx.y} * args.coarse.outputs;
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

size_t refine_workspace_bytes(int rows, int vocab_size) {
  return ceil_div(rows, kBatchRows) * (sizeof(Batch) + sizeof(Contender) * round_up(vocab_size, kStripOutputs));
}

void refine_logits(const RefineArgs& args, const Queue& queue) {
  if (args.tokens == 0) return;
  const int batch_count = ceil_div(args.rows, kBatchRows);
  auto* batches = reinterpret_cast<Batch*>(queue.scratch.data());
  launch(peaks_kernel, dim3(kTokenClasses / kPeakThreads, args.rows), kPeakThreads, queue, args, batches);
  launch(seeds_kernel, dim3(kSeedBlocks, args.rows), kSeedThreads, queue, args, batches);
  if (args.settings == nullptr) return;
  const Workspace workspace{batches, reinterpret_cast<Contender*>(batches + batch_count)};
  launch(contenders_kernel, dim3(ceil_div(args.tokens, kStripOutputs), batch_count), kStripThreads, queue, args,
         workspace);
  launch(refine_kernel, dim3(2 * queue.multiprocessors, batch_count), kRefineThreads, queue, args, workspace);
}

}  // namespace ampflash::cuda
