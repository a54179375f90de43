// Step 1 of making an int4 LM head's approximate logits precise. kernels/refinement.h gives the method.
// - peaks_kernel finds the highest logit of each class (token id modulo kTokenClasses).
// - seeds_kernel corrects the highest logits (the seeds), and derives from them a lower bound (the floor) on each row's
//   k-th highest logit.
#include "kernels/cuda/grid_barrier.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/sampling/refine_batch.cuh"
#include "kernels/cuda/sampling/selection.cuh"
#include "kernels/cuda/vectors.cuh"

namespace ampflash::cuda::refine {
namespace {

constexpr int kPeakThreads = 128;
constexpr int kSeedThreads = 1024;
constexpr int kBlockClasses = 512;
constexpr int kSeedBlocks = kTokenClasses / kBlockClasses;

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
  batch.seed_counts[place] = 0;
  batch.finished_blocks[place] = 0;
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
  __shared__ Ranked seeds[kMaxSeeds];
  const int place = row % kBatchRows;
  const auto thread = static_cast<int>(threadIdx.x);
  if (!arrives_last(batch.finished_blocks[place], kSeedBlocks)) return;
  const int count = __ldcg(&batch.seed_counts[place]);
  const float own = thread < count ? __ldcg(&batch.seeds[place][thread]) : 0;
  if (thread < count) seeds[thread] = rank(own, thread);
  __syncthreads();
  if (thread >= count) return;
  int better = 0;
  for (int other = 0; other < count; ++other) better += seeds[other] > seeds[thread] ? 1 : 0;
  if (better == args.top_k(row) - 1) batch.floors[place] = args.floor_under(own);
}

// Without the 1, ptxas spills registers on sm_80 in order to fit a second block on an SM.
__global__ void __launch_bounds__(kSeedThreads, 1)
    seeds_kernel(const __grid_constant__ RefineArgs args, Batch* batches) {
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

}  // namespace

void run_seeds(const RefineArgs& args, Batch* batches, const Queue& queue) {
  launch(peaks_kernel, dim3(kTokenClasses / kPeakThreads, args.rows), kPeakThreads, queue, args, batches);
  launch(seeds_kernel, dim3(kSeedBlocks, args.rows), kSeedThreads, queue, args, batches);
}

}  // namespace ampflash::cuda::refine
