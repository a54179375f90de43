// Routes rows to experts in a single launch. Each block scores a group of 16 rows for a few experts. The last block of
// a group to finish chooses the experts of those rows. The last block to finish choosing then sorts all pairs (a row
// with one of its experts) into batches, by expert. No block ever waits for another.
#pragma once

#include "kernels/cuda/experts/batch.cuh"
#include "kernels/cuda/grid_barrier.cuh"
#include "kernels/cuda/reduce.cuh"
#include "kernels/expert_choice.h"

namespace ampflash::cuda {

struct Routing {
  Router router;
  const Bf16* x;
  int rows;
  int hidden;
  const int32_t* used_rows;
  ExpertWeights* weights;
  int32_t* distinct;
  // counters[0] counts the blocks that have finished choosing experts, and counters[1 + g] those that have finished
  // scoring the g-th group of 16 rows.
  uint32_t* counters;
  ExpertWorkspace workspace;
};

// A block scores each of its rows for 8 * kScoreTiles experts. With a larger kScoreTiles the rows are read less often,
// and with a smaller one a call with few rows spreads over more SMs. A score's bits are the same either way.
template <int kScoreTiles, int kBatchRows>
class RouterBlock {
 public:
  struct Shared {
    float4 scores[kScoreTiles][kExpertWarps][kWarpSize];
    ChosenExperts chosen[kRouterRows];
    int counts[kMaxExperts];
    int first_batches[kMaxExperts];
    int warp_totals[kExpertWarps];
  };

  __host__ __device__ static int blocks_across(const Routing& args) {
    return ceil_div(args.router.scores(), 8 * kScoreTiles);
  }
  static int blocks(const Routing& args) { return ceil_div(args.rows, kRouterRows) * blocks_across(args); }

  __device__ RouterBlock(const Routing& args, Shared& shared, int block)
      : args_(args),
        shared_(shared),
        first_row_(block / blocks_across(args) * kRouterRows),
        first_score_(block % blocks_across(args) * 8 * kScoreTiles),
        used_rows_(args.used_rows != nullptr ? *args.used_rows : args.rows) {}

  __device__ __forceinline__ void run() const {
    score();
    if (!arrives_last(args_.counters[1 + first_row_ / kRouterRows], blocks_across(args_))) return;
    ChosenExperts* chosen = args_.rows <= kRouterRows ? shared_.chosen : args_.workspace.chosen;
    args_.rows <= kExpertWarps ? choose<1>(chosen) : choose<kRouterRows / kExpertWarps>(chosen);
    for (int expert = thread(); expert < kMaxExperts; expert += kExpertThreads) shared_.counts[expert] = 0;
    if (!arrives_last(args_.counters[0], ceil_div(args_.rows, kRouterRows))) return;

    for_each_pair(chosen, [&](int /*pair*/, int expert) { atomicAdd(&shared_.counts[expert], 1); });
    __syncthreads();
    lay_out_batches();
    __syncthreads();
    // The order of an expert's pairs differs from run to run, which changes no result.
    for_each_pair(chosen, [&](int pair, int expert) {
      const unsigned place = atomicAdd(&shared_.counts[expert], 1);
      ExpertBatch& batch = args_.workspace.batches[shared_.first_batches[expert] + place / kBatchRows];
      batch.pairs[place % kBatchRows] = pair;
    });
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int warp() { return static_cast<int>(threadIdx.x / kWarpSize); }

  // Loads eight values from one of a matrix's `rows` rows, or zeros from beyond its edges.
  [[nodiscard]] __device__ __forceinline__ uint4 load(const Bf16* matrix, int rows, int row, int input) const {
    return row < rows && input < args_.hidden ? load_as<uint4>(matrix + int64_t{row} * args_.hidden + input) : uint4{};
  }

  // Computes the block's scores. The warps divide K among them, round-robin in runs of 32 inputs. Operands go straight
  // from global memory into mma fragments.
  __device__ __forceinline__ void score() const {
    constexpr int kTurnInputs = kExpertWarps * kSlabInputs;
    constexpr int kTurnsAtOnce = 8 / kScoreTiles;
    const Router& router = args_.router;
    if (first_row_ == 0) prefetch_weights();
    const int line = lane() / 4;
    float sums[kScoreTiles][4] = {};
#pragma unroll 1
    for (int first = 0; first < args_.hidden; first += kTurnsAtOnce * kTurnInputs) {
      uint4 x[kTurnsAtOnce][2];
      uint4 weights[kTurnsAtOnce][kScoreTiles];
#pragma unroll
      for (int turn = 0; turn < kTurnsAtOnce; ++turn) {
        const int input = first + turn * kTurnInputs + warp() * kSlabInputs + lane() % 4 * 8;
#pragma unroll
        for (int tile = 0; tile < kScoreTiles; ++tile)
          weights[turn][tile] = load(router.weights, router.scores(), first_score_ + 8 * tile + line, input);
#pragma unroll
        for (int half = 0; half < 2; ++half)
          x[turn][half] = load(args_.x, args_.rows, first_row_ + 8 * half + line, input);
      }
#pragma unroll
      for (int i = 0; i < kTurnsAtOnce * kScoreTiles; ++i) {
        const auto [upper, lower] = x[i / kScoreTiles];
        const uint4 column = weights[i / kScoreTiles][i % kScoreTiles];
        mma_half<true>(sums[i % kScoreTiles], {upper.x, lower.x, upper.y, lower.y}, column.x, column.y);
        mma_half<true>(sums[i % kScoreTiles], {upper.z, lower.z, upper.w, lower.w}, column.z, column.w);
      }
    }
#pragma unroll
    for (int tile = 0; tile < kScoreTiles; ++tile)
      shared_.scores[tile][warp()][lane()] = {sums[tile][0], sums[tile][1], sums[tile][2], sums[tile][3]};
    __syncthreads();
    if (warp() < kScoreTiles) store_scores(warp());
  }

  // Prefetches all of the block's weights into L2 at once, so that only score()'s first loads wait for memory.
  __device__ __forceinline__ void prefetch_weights() const {
    const Router& router = args_.router;
    const int scores = min(8 * kScoreTiles, router.scores() - first_score_);
    prefetch_bytes(router.weights + first_score_ * args_.hidden, 2 * scores * args_.hidden, thread(), kExpertThreads);
    if (router.scales != nullptr && thread() == 0) prefetch_l2(router.scales + min(first_score_, router.experts - 1));
  }

  __device__ __forceinline__ void store_scores(int tile) const {
    float4 total{};
#pragma unroll
    for (const auto& of_warp : shared_.scores[tile]) {
      const float4 part = of_warp[lane()];
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    const int64_t stride = args_.workspace.score_stride;
    const int row = first_row_ + lane() / 4;
    const int column = first_score_ + 8 * tile + lane() % 4 * 2;
    if (column >= stride) return;
    float* scores = args_.workspace.scores + row * stride + column;
    if (row < args_.rows) store_as(scores, float2{total.x, total.y});
    if (row + 8 < args_.rows) store_as(scores + 8 * stride, float2{total.z, total.w});
  }

  // Chooses the rows' experts and computes their weights. A warp handles kRows rows at once, so that their latencies
  // overlap. Lane i ends up with each row's i-th best expert.
  template <int kRows>
  __device__ __forceinline__ void choose(ChosenExperts* chosen) const {
    const Router& router = args_.router;
    const int first_row = first_row_ + warp() * kRows;
    uint32_t keys[kRows][kMaxExperts / kWarpSize];
    float gates[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float* scores =
          args_.workspace.scores + int64_t{min(first_row + row, args_.rows - 1)} * args_.workspace.score_stride;
      gates[row] = router.gates_shared ? scores[router.experts] : INFINITY;
#pragma unroll
      for (int i = 0; i < kMaxExperts / kWarpSize; ++i) {
        const int expert = i * kWarpSize + lane();
        const uint32_t key = expert_key(scores[min(expert, router.experts - 1)], expert);
        keys[row][i] = expert < router.experts ? key : 0;
      }
    }
    uint32_t own[kRows] = {};
#pragma unroll 1
    for (int place = 0; place < router.chosen; ++place) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const uint32_t best = take_best(keys[row]);
        if (lane() == place) own[row] = best;
      }
    }
    const bool is_chosen = lane() < router.chosen;
    float weights[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const float scale = is_chosen && router.scales != nullptr ? router.scales[expert_of_key(own[row])] : 1;
      const float top_score = score_of_key(__shfl_sync(kAllLanes, own[row], 0));
      const float weight = is_chosen ? __expf(score_of_key(own[row]) - top_score) : 0;
      weights[row] = __fdividef(weight, warp_reduce(weight, Sum{})) * scale;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = first_row + i;
      if (row >= args_.rows || lane() >= kMaxChosenExperts) break;
      chosen[row].at[lane()] = static_cast<uint8_t>(expert_of_key(own[i]));
      args_.weights[row].routed[lane()] = row < used_rows_ ? weights[i] : 0;
      if (lane() == 0) args_.weights[row].shared = row < used_rows_ ? __fdividef(1, 1 + __expf(-gates[i])) : 0;
    }
  }

  // Returns the highest of the warp's keys, and replaces it with 0.
  __device__ __forceinline__ static uint32_t take_best(uint32_t (&keys)[8]) {
    const uint32_t highest =
        max(max(max(keys[0], keys[1]), max(keys[2], keys[3])), max(max(keys[4], keys[5]), max(keys[6], keys[7])));
    const uint32_t best = __reduce_max_sync(kAllLanes, highest);
#pragma unroll
    for (uint32_t& key : keys) key = key == best ? 0 : key;
    return best;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_pair(const ChosenExperts* chosen, const Visit& visit) const {
    constexpr int kRowsAtOnce = kExpertThreads / kMaxChosenExperts;
    constexpr int kLoadsAtOnce = 8;
    const int place = thread() % kMaxChosenExperts;
    const int rows = place < args_.router.chosen ? min(used_rows_, args_.rows) : 0;
#pragma unroll 1
    for (int first = thread() / kMaxChosenExperts; first < rows; first += kLoadsAtOnce * kRowsAtOnce) {
      int experts[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) experts[i] = chosen[min(first + i * kRowsAtOnce, rows - 1)].at[place];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const int row = first + i * kRowsAtOnce;
        if (row < rows) visit(row * args_.router.chosen + place, experts[i]);
      }
    }
  }

  // Gives each expert its batches, by a prefix sum over the experts, and sets the counts back to zero.
  __device__ __forceinline__ void lay_out_batches() const {
    constexpr int kOwnExperts = kMaxExperts / kExpertThreads;
    // One prefix sum carries two counts: batches in its low 20 bits, and experts that have any pairs in the bits above.
    constexpr int kOneExpert = 1 << 20;
    int own = 0;
#pragma unroll
    for (int i = 0; i < kOwnExperts; ++i) {
      const int count = shared_.counts[kOwnExperts * thread() + i];
      own += ceil_div(count, kBatchRows) + (count > 0 ? kOneExpert : 0);
    }
    int through = warp_prefix_sum(own);
    if (lane() == kWarpSize - 1) shared_.warp_totals[warp()] = through;
    __syncthreads();
    int total = 0;
#pragma unroll
    for (int other = 0; other < kExpertWarps; ++other) {
      if (other == warp()) through += total;
      total += shared_.warp_totals[other];
    }

    ExpertBatch* batches = args_.workspace.batches;
    int batch = (through - own) % kOneExpert;
    for (int expert = kOwnExperts * thread(); expert < kOwnExperts * (thread() + 1); ++expert) {
      shared_.first_batches[expert] = batch;
#pragma unroll 1
      for (int left = shared_.counts[expert]; left > 0; left -= kBatchRows, ++batch) {
        batches[batch].expert = expert;
        batches[batch].activated_strips = 0;
        batches[batch].rows = min(left, kBatchRows);
      }
      shared_.counts[expert] = 0;
    }
#pragma unroll 1
    for (batch = total % kOneExpert + thread(); batch < args_.workspace.most_batches; batch += kExpertThreads)
      batches[batch].rows = 0;
    if (thread() == 0 && args_.distinct != nullptr) *args_.distinct = total / kOneExpert;
  }

  const Routing& args_;
  Shared& shared_;
  int first_row_;
  int first_score_;
  int used_rows_;
};

}  // namespace ampflash::cuda
