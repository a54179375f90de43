#include "kernels/cpu/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/attention_mask.h"
#include "kernels/cpu/attention_codecs.h"
#include "kernels/cpu/vectorised.h"
#include "kernels/operations.h"

namespace ampflash::cpu {
namespace {

constexpr int kLanes = 8;
constexpr int kVectorsAtOnce = 8;  // independent accumulators, enough to hide the latency of a multiply-add
constexpr int kDimStep = kLanes * kVectorsAtOnce;
constexpr int kRowsPerTask = 32;
constexpr float kNoScore = -std::numeric_limits<float>::infinity();

using Lanes = float __attribute__((vector_size(kLanes * sizeof(float)), aligned(alignof(float)), may_alias));
using TileScores = std::array<float, kKeyTile>;

// One thread's work: up to kRowsPerTask query vectors of one sequence that share a KV head. Each tile of keys and
// values is converted to float once for all of them.
struct Task {
  int sequence;
  int kv_head;
  int first_pair;
};

// The online softmax of one (row, query head) pair.
struct RowState {
  int64_t row;
  int head;
  RowMask mask;
  float* query;
  float* sums;
  float max = kNoScore;
  float denominator = 0;
};

// kKeyTile keys and values as floats, each padded with zeros to `width` dimensions.
struct Tile {
  int width;
  float* keys;
  float* values;
};

AMPFLASH_VECTORISED void score_keys(const float* query, const Tile& tile, uint32_t visible, TileScores& scores) {
  for (int first = 0; first < kKeyTile; first += kVectorsAtOnce) {
    if ((visible >> first & low_bits(kVectorsAtOnce)) == 0) continue;
    std::array<float, size_t{kLanes} * kVectorsAtOnce> lanes;
    Lanes sums[kVectorsAtOnce] = {};
    for (int dim = 0; dim < tile.width; dim += kLanes) {
      const Lanes part = *reinterpret_cast<const Lanes*>(query + dim);
#pragma GCC unroll 8
      for (int key = 0; key < kVectorsAtOnce; ++key) {
        sums[key] += part * *reinterpret_cast<const Lanes*>(tile.keys + ptrdiff_t{first + key} * tile.width + dim);
      }
    }
    std::memcpy(lanes.data(), sums, sizeof(sums));
    for (int key = 0; key < kVectorsAtOnce; ++key) {
      const float* x = &lanes[static_cast<size_t>(key) * kLanes];
      scores[first + key] = ((x[0] + x[4]) + (x[1] + x[5])) + ((x[2] + x[6]) + (x[3] + x[7]));
    }
  }
}

AMPFLASH_VECTORISED void add_values(float* sums, float decay, const Tile& tile, uint32_t visible,
                                    const TileScores& weights) {
  for (int dim = 0; dim < tile.width; dim += kDimStep) {
    auto* stored = reinterpret_cast<Lanes*>(sums + dim);
    Lanes held[kVectorsAtOnce];
#pragma GCC unroll 8
    for (int i = 0; i < kVectorsAtOnce; ++i) held[i] = stored[i] * decay;
    for (uint32_t left = visible; left != 0; left &= left - 1) {
      const int key = std::countr_zero(left);
      const auto* value = reinterpret_cast<const Lanes*>(tile.values + ptrdiff_t{key} * tile.width + dim);
#pragma GCC unroll 8
      for (int i = 0; i < kVectorsAtOnce; ++i) held[i] += value[i] * weights[key];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kVectorsAtOnce; ++i) stored[i] = held[i];
  }
}

void attend(const AttentionArgs& args, const Tile& tile, uint32_t visible, RowState& state) {
  TileScores scores;
  score_keys(state.query, tile, visible, scores);
  float max = state.max;
  for (uint32_t left = visible; left != 0; left &= left - 1) {
    float& score = scores[std::countr_zero(left)];
    score *= args.scale;
    if (args.soft_cap > 0) score = args.soft_cap * std::tanh(score / args.soft_cap);
    max = std::max(max, score);
  }
  const float decay = std::exp(state.max - max);
  state.max = max;
  state.denominator *= decay;
  for (uint32_t left = visible; left != 0; left &= left - 1) {
    float& score = scores[std::countr_zero(left)];
    score = std::exp(score - max);
    state.denominator += score;
  }
  add_values(state.sums, decay, tile, visible, scores);
}

void decode_token(const AttentionArgs& args, const Task& task, int position, float* key, float* value) {
  const PagedCache& cache = args.cache;
  const CachedToken place(cache.table, task.sequence, position);
  const CacheSlot slot{place.page, place.token, task.kv_head};
  read_cached(cache.v, cache.v_scales, cache.codec, args.type, slot, {value, static_cast<size_t>(args.head_dim)});
  if (!cache.compact_keys) {
    read_cached(cache.k, cache.k_scales, cache.codec, args.type, slot, {key, static_cast<size_t>(args.head_dim)});
    return;
  }
  constexpr int kHalf = kCompactKeyDims / 2;
  std::array<float, kCompactKeyDims> rotated;
  read_cached(cache.k, cache.k_scales, cache.codec, args.type, slot, rotated);
  std::copy_n(value, args.head_dim, key);
  std::copy_n(rotated.begin(), kHalf, key);
  std::copy_n(rotated.begin() + kHalf, kHalf, key + args.head_dim / 2);
}

void write_row(const AttentionArgs& args, const RowState& state) {
  const float inverse = state.denominator == 0 ? 0 : 1 / state.denominator;
  auto* out = static_cast<uint16_t*>(args.out) + state.row * args.out_row_stride + state.head * args.out_head_stride;
  for (int dim = 0; dim < args.head_dim; ++dim) {
    const float value = state.sums[dim] * inverse;
    out[dim] = args.type == HalfType::kBf16 ? to_bf16(value).bits : to_fp16(value).bits;
  }
  if (args.log_sum_exp != nullptr) {
    args.log_sum_exp[state.row * args.heads + state.head] = state.max + std::log(state.denominator);
  }
}

void run_task(const AttentionArgs& args, const Task& task) {
  const SequenceExtent sequence = sequence_extent(args.sequences, task.sequence);
  const int group = args.heads / args.kv_heads;
  const int pairs = std::min(kRowsPerTask, sequence.rows * group - task.first_pair);
  const int width = round_up(args.head_dim, kDimStep);
  std::vector<float> memory(static_cast<size_t>(2 * (kKeyTile + pairs)) * width);
  const auto vector_at = [&](int index) { return memory.data() + ptrdiff_t{index} * width; };
  const Tile tile{width, vector_at(0), vector_at(kKeyTile)};

  std::vector<RowState> states;
  int begin = sequence.length;
  int end = 0;
  for (int i = 0; i < pairs; ++i) {
    const int row = (task.first_pair + i) / group;
    const RowState state{.row = sequence.first_row + row,
                         .head = task.kv_head * group + (task.first_pair + i) % group,
                         .mask = row_mask(args, sequence, row),
                         .query = vector_at(2 * (kKeyTile + i)),
                         .sums = vector_at(2 * (kKeyTile + i) + 1)};
    widen(static_cast<const uint16_t*>(args.q) + state.row * args.q_row_stride + state.head * args.q_head_stride,
          args.type, {state.query, static_cast<size_t>(args.head_dim)});
    begin = std::min(begin, state.mask.begin);
    end = std::max(end, state.mask.end);
    states.push_back(state);
  }

  for (int first_key = begin / kKeyTile * kKeyTile; first_key < end; first_key += kKeyTile) {
    for (int key = std::max(first_key, begin); key < std::min(first_key + kKeyTile, end); ++key) {
      decode_token(args, task, key, vector_at(key - first_key), vector_at(kKeyTile + key - first_key));
    }
    for (RowState& state : states) {
      const uint32_t visible = state.mask.visible(first_key, sequence.prefix());
      if (visible != 0) attend(args, tile, visible, state);
    }
  }
  for (const RowState& state : states) write_row(args, state);
}

}  // namespace

void attention(const AttentionArgs& args, ThreadPool& threads) {
  check_supported(args);
  std::vector<Task> tasks;
  for (int sequence = 0; sequence < args.sequences.count; ++sequence) {
    const int pairs = sequence_extent(args.sequences, sequence).rows * (args.heads / args.kv_heads);
    for (int kv_head = 0; kv_head < args.kv_heads; ++kv_head) {
      for (int first = 0; first < pairs; first += kRowsPerTask) tasks.push_back({sequence, kv_head, first});
    }
  }
  threads.for_each(std::ssize(tasks), [&](int64_t index) { run_task(args, tasks[index]); });
}

}  // namespace ampflash::cpu
