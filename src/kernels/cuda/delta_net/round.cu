// Gated DeltaNet for a round: replays the log, then verifies a draft tree, with one read and at most one write of S.
//
// The rows of S (one for each value dimension) evolve independently, so a warp keeps eight of them in registers and
// runs the recurrence token by token in fp32. Every token therefore sees the same arithmetic, whether it is decoded
// alone, verified in a tree or replayed. The chunked form would be cheaper, but its bits depend on where a chunk
// starts.
#include "kernels/cuda/delta_net/tokens.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/partial_sums.cuh"

namespace ampflash::cuda::delta {
namespace {

constexpr int kTileTokens = 36;  // how many tokens fit in shared memory; a longer log is replayed in several tiles
constexpr int kVector = 8;       // bf16 values in 16 bytes
constexpr int kRowLanes = 8;     // how many lanes share a row of S
constexpr int kWarpValues = 8;

// A block has kValues of a head's value dimensions.
template <int kValues>
struct Shared {
  float k[kTileTokens][kDim];
  float q[kMaxTreeRows][kDim];
  float v[kTileTokens][kValues];  // each token's v, until its update u replaces it
  union {
    Bf16 inputs[kDeltaHistory + kTileTokens][2 * kDim + kValues];  // k, q and v before the convolution
    float recalled[kMaxTreeRows][kValues];                         // S q, with S from before the row's own update
  };
  Bf16 z[kMaxTreeRows][kValues];
  float decay[kTileTokens];
  float beta[kTileTokens];
  uint32_t ancestors[kMaxTreeRows];  // for each row, without the row itself
  int order[kMaxTreeRows];           // the rows, in the order in which they are verified
  bool is_last_block;
};

// A thread's part of S: 16 keys of two neighbouring rows.
class StateSlice {
 public:
  __device__ __forceinline__ void load(const float* rows) {
    for_each([&](LaneValues& own, int row, int key) { own = load_as<LaneValues>(rows + row * kDim + key); });
  }
  __device__ __forceinline__ void store(float* rows) {
    for_each([&](LaneValues& own, int row, int key) { store_as(rows + row * kDim + key, own); });
  }

  // S = decay * S + u k^T
  __device__ __forceinline__ void update(float decay, float2 u, const float* k) {
    for_each([&](LaneValues& own, int row, int key) {
      const auto keys = load_as<LaneValues>(k + key);
#pragma unroll
      for (int i = 0; i < kLaneDims; ++i)
        own.at[i] = fmaf(row == 0 ? u.x : u.y, keys.at[i], __fmul_rn(decay, own.at[i]));
    });
  }

  // This lane's terms of S x, for its two rows.
  __device__ __forceinline__ float2 times(const float* x) {
    float sums[2][2] = {};
    int part = 0;
    for_each([&](LaneValues& own, int row, int key) {
      float& sum = sums[row][part++ / 2 % 2];
      sum = dot(own, load_as<LaneValues>(x + key), sum);
    });
    return {sums[0][0] + sums[0][1], sums[1][0] + sums[1][1]};
  }

 private:
  static constexpr int kRuns = kDim / (kRowLanes * kLaneDims);

  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int row = 0; row < 2; ++row)
        visit(values_[row][run], row, (run * kRowLanes + lane() % kRowLanes) * kLaneDims);
    }
  }

  LaneValues values_[2][kRuns] = {};
};

// Sums `low` over each pair of lanes `distance` apart into the lower lane, and `high` into the upper one.
__device__ __forceinline__ float sum_across(float low, float high, int distance) {
  const bool is_upper = (lane() & distance) != 0;
  return (is_upper ? high : low) + __shfl_xor_sync(kAllLanes, is_upper ? low : high, distance);
}

// Loads four partial sums at a time. A large matmul leaves no more, and all eight would need too many registers.
__device__ __forceinline__ Pack<float, kVector> add_partial_sums(const Bf16* source, const PartialSums& layout) {
  constexpr int kAtOnce = 4;
  auto sums = PendingSum<kVector, kAtOnce>(source, layout).sum();
#pragma unroll 1
  for (int index = kAtOnce; index < layout.count; ++index) {
    const auto term = PendingSum<kVector, 1>(source + index * layout.stride, {}).sum();
#pragma unroll
    for (int i = 0; i < kVector; ++i) sums.at[i] += term.at[i];
  }
  return sums;
}

template <int kBlocksPerHead>
class RoundBlock {
 public:
  static constexpr int kValues = kDim / kBlocksPerHead;
  static constexpr int kWarps = kValues / kWarpValues;
  static constexpr int kThreads = kWarps * kWarpSize;
  using Memory = Shared<kValues>;

  __device__ RoundBlock(const DeltaNetArgs& args, Memory& shared)
      : args_(args), shared_(shared), sequence_(args, static_cast<int>(blockIdx.y)), columns_(args.shape, head()) {}

  __device__ __forceinline__ void run(uint32_t* counters) {
    float* stored = sequence_.matrix(head()) + (first_value() + own_values()) * kDim;
    StateSlice state;
    if (sequence_.has_stored_matrices()) state.load(stored);
    if (warp() == kWarps - 1) order_rows();
    int first = sequence_.first;
    for (;;) {
      const int end = rows() - first > kTileTokens ? min(first + kTileTokens, 0) : rows();
      prepare_tile(first, end);
      for (int index = first; index < min(end, 0); ++index) {
        predict<false>(state, index - first, 0);
        update(state, index - first);
        if (index + 1 == sequence_.stored_end) state.store(stored);
      }
      if (end == rows()) break;
      first = end;
      __syncthreads();
    }
    verify_tree(state, -first);
    __syncthreads();
    write_outputs(-first, counters);
  }

 private:
  static __device__ int head() { return static_cast<int>(blockIdx.x) / kBlocksPerHead; }
  static __device__ int first_value() { return static_cast<int>(blockIdx.x) % kBlocksPerHead * kValues; }
  static __device__ int own_values() { return thread() / kRowLanes * 2; }
  [[nodiscard]] __device__ int rows() const { return sequence_.extent.rows; }

  [[nodiscard]] __device__ UnscaledOutput* unscaled(int row) const {
    return reinterpret_cast<UnscaledOutput*>(args_.workspace) +
           (sequence_.extent.first_row + row) * args_.shape.value_heads + head();
  }

  // The column among a token's inputs for a column of Shared::inputs, or, past its end, of Shared::z.
  [[nodiscard]] __device__ int input_column(int column) const {
    if (column < 2 * kDim) return column < kDim ? columns_.k + column : columns_.q + column - kDim;
    column -= 2 * kDim;
    return first_value() + (column < kValues ? columns_.v + column : columns_.z + column - kValues);
  }

  // Sorts the rows by their parents, in depth-first order, so that S seldom has to restart from the root. Reversing
  // the bits of a set of ancestors gives a key with that order.
  __device__ __forceinline__ void order_rows() const {
    const uint32_t ancestors = lane() < rows() ? sequence_.path(lane()) & low_bits(lane()) : 0;
    const uint32_t key = __brev(ancestors);
    int place = 0;
    for (int other = 0; other < rows(); ++other) {
      const uint32_t other_key = __shfl_sync(kAllLanes, key, other);
      place += other_key < key || (other_key == key && other < lane()) ? 1 : 0;
    }
    shared_.ancestors[lane()] = ancestors;
    if (lane() < rows()) shared_.order[place] = lane();
  }

  // Puts q, k, v, decay and beta of the tokens from `first` to `end` in shared memory, and logs the rows among them.
  __device__ __forceinline__ void prepare_tile(int first, int end) const {
    // Warps take turns at k, v and q. Logged tokens need no q, so it gets the fewest warps.
    const int part = warp() % 3;
    const int column = (part == 0   ? 0
                        : part == 1 ? 2 * kDim
                                    : kDim) +
                       lane() * kLaneDims % (part == 1 ? kValues : kDim);
    const auto taps = load_as<LaneTaps>(args_.weights.convolution + input_column(column) * kDeltaTaps);
    fetch_logged(first, min(end, 0));
    if (const int token = kThreads - 1 - thread(); token < end - first) prepare_gates(first + token, token);
    if (end > 0) fetch_rows(first);
    wait_copies<0>();
    __syncthreads();

    constexpr int kAtOnce = 2 * kBlocksPerHead;
    const int warps = (kWarps + 2 - part) / 3;
    for (int next = (part == 2 ? 0 : first) + warp() / 3; next < end; next += kAtOnce * warps) {
      LaneValues results[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const LaneValues values = convolve_token(taps, min(next + i * warps, end - 1), first, column);
        const LaneValues unit = normalized(values, part == 2 ? kDeltaQueryScale : 1);
        results[i] = part == 1 ? values : unit;
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int index = next + i * warps;
        if (index >= end || (part == 1 && lane() * kLaneDims >= kValues)) continue;
        float* row = part == 0 ? shared_.k[index - first] : part == 1 ? shared_.v[index - first] : shared_.q[index];
        store_as(row + lane() * kLaneDims, results[i]);
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void fetch_logged(int first, int end) const {
    constexpr int kVectors = (2 * kDim + kValues) / kVector;
    for (int task = thread(); task < (kDeltaHistory + end - first) * kVectors; task += kThreads) {
      const int index = first - kDeltaHistory + task / kVectors;
      const int column = task % kVectors * kVector;
      copy_async_or_zero(shared_address(&shared_.inputs[task / kVectors][column]),
                         sequence_.log_entry(index) + input_column(column), sequence_.exists(index));
    }
    commit_copies();
  }

  // Adds up the rows' partial sums, and rounds them as the log stores them.
  __device__ __forceinline__ void fetch_rows(int first) const {
    constexpr int kInputs = 2 * kDim + kValues;
    constexpr int kVectors = (kInputs + kValues) / kVector;
    const bool logs_keys = columns_.is_first_of_key_head && first_value() == 0;
    for (int task = thread(); task < rows() * kVectors; task += kThreads) {
      const int row = task / kVectors;
      const int column = task % kVectors * kVector;
      const auto sums = add_partial_sums(sequence_.inputs(row) + input_column(column), args_.input_sums);
      store_bf16(
          column < kInputs ? &shared_.inputs[kDeltaHistory + row - first][column] : &shared_.z[row][column - kInputs],
          sums);
      if (column < kInputs && (column >= 2 * kDim || logs_keys))
        store_bf16(sequence_.log_entry(row) + input_column(column), sums);
    }
  }

  __device__ __forceinline__ void prepare_gates(int index, int token) const {
    using Gate = PendingSum<1, PartialSums::kMost>;
    const PartialSums sums = index < 0 ? PartialSums{} : args_.gate_sums;
    const Gate a(sequence_.gates(index) + columns_.a, sums);
    const Gate b(sequence_.gates(index) + columns_.b, sums);
    const uint32_t pair = narrow_pair(a.sum().at[0], b.sum().at[0]);
    shared_.decay[token] = expf(args_.weights.log_decay(head(), widen_pair(pair).x));
    shared_.beta[token] = sigmoid(widen_pair(pair).y);
    if (index < 0 || first_value() > 0) return;
    Bf16* logged = sequence_.log_entry(index) + args_.shape.channels();
    logged[columns_.a] = {static_cast<uint16_t>(pair)};
    logged[columns_.b] = {static_cast<uint16_t>(pair >> 16)};
  }

  // In a tree, the convolution reads a row's ancestors, and not the rows before it.
  [[nodiscard]] __device__ __forceinline__ LaneValues convolve_token(const LaneTaps& taps, int index, int first,
                                                                     int column) const {
    uint32_t ancestors = index > 0 ? shared_.ancestors[index] : 0;
    uint2 inputs[kDeltaTaps];
#pragma unroll
    for (int tap = kDeltaTaps - 1; tap >= 0; --tap) {
      inputs[tap] = load_as<uint2>(&shared_.inputs[kDeltaHistory + index - first][column]);
      index = ancestors != 0 ? 31 - __clz(static_cast<int>(ancestors)) : min(index, 0) - 1;
      ancestors &= low_bits(index);
    }
    return convolve(taps, inputs);
  }

  // Replaces the token's v by u = beta * (v - decay * S k). With kIsRow, also stores S q for row `row`.
  template <bool kIsRow>
  __device__ __forceinline__ void predict(StateSlice& state, int token, int row) const {
    // Of the eight lanes that share two rows of S, lanes 0 and 2 end up with those rows' S k, and 4 and 6 with S q.
    const int value = own_values() + lane() / 2 % 2;
    const float decay = shared_.decay[token];
    const float beta = shared_.beta[token];
    const float v = lane() % 2 == 0 && lane() % kRowLanes < 4 ? shared_.v[token][value] : 0;
    const float2 keyed = state.times(shared_.k[token]);
    const float2 queried = kIsRow ? state.times(shared_.q[row]) : float2{};
    float sum = sum_across(sum_across(keyed.x, queried.x, 4), sum_across(keyed.y, queried.y, 4), 2);
    sum += __shfl_xor_sync(kAllLanes, sum, 1);
    if (lane() % 2 == 0) {
      if (lane() % kRowLanes < 4) {
        shared_.v[token][value] = __fmul_rn(beta, fmaf(-decay, sum, v));
      } else if (kIsRow) {
        shared_.recalled[row][value] = sum;
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void update(StateSlice& state, int token) const {
    state.update(shared_.decay[token], load_as<float2>(&shared_.v[token][own_values()]), shared_.k[token]);
  }

  // A row needs only its parent's S, so leaves never update it. `root` is row 0's place in the tile.
  __device__ __forceinline__ void verify_tree(const StateSlice& committed, int root) const {
    StateSlice state = committed;
    uint32_t applied = 0;  // the rows that `state` includes
    for (int place = 0; place < rows(); ++place) {
      const int row = shared_.order[place];
      const uint32_t ancestors = shared_.ancestors[row];
      if ((applied & ~ancestors) != 0) {
        state = committed;
        applied = 0;
      }
      for (uint32_t missing = ancestors & ~applied; missing != 0; missing &= missing - 1)
        update(state, root + __ffs(static_cast<int>(missing)) - 1);
      applied = ancestors;
      predict<true>(state, root + row, row);
    }
  }

  // The gated RMSNorm of decay * S q + u (k.q), which is what the updated S would give for q. The norm spans the whole
  // head, so where blocks share a head, each leaves its part in the workspace and the last to finish scales them all.
  __device__ __forceinline__ void write_outputs(int root, uint32_t* counters) const {
    constexpr int kParts = kValues / kWarpSize;
    for (int row = warp(); row < rows(); row += kWarps) {
      const int token = root + row;
      const float overlap = warp_reduce(dot(load_as<LaneValues>(shared_.k[token] + lane() * kLaneDims),
                                            load_as<LaneValues>(shared_.q[row] + lane() * kLaneDims)),
                                        Sum{});
      float values[kParts];
      float squares[kParts];
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int value = part * kWarpSize + lane();
        const float out =
            fmaf(shared_.v[token][value], overlap, __fmul_rn(shared_.decay[token], shared_.recalled[row][value]));
        squares[part] = warp_reduce(__fmul_rn(out, out), Sum{});
        values[part] = silu_times(to_float(shared_.z[row][value]), out * args_.weights.norm[first_value() + value]);
      }
      if constexpr (kBlocksPerHead == 1) {
        write_row(row, values, squares);
      } else {
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          unscaled(row)->values[first_value() + part * kWarpSize + lane()] = values[part];
          if (lane() == 0) unscaled(row)->squares[first_value() / kWarpSize + part] = squares[part];
        }
      }
    }
    if constexpr (kBlocksPerHead > 1) {
      if (finishes_last(counters)) scale_outputs();
    }
  }

  __device__ __forceinline__ void scale_outputs() const {
    for (int row = warp(); row < rows(); row += kWarps) {
      float values[UnscaledOutput::kParts];
      float squares[UnscaledOutput::kParts];
#pragma unroll
      for (int part = 0; part < UnscaledOutput::kParts; ++part) {
        values[part] = __ldcg(&unscaled(row)->values[part * kWarpSize + lane()]);
        squares[part] = __ldcg(&unscaled(row)->squares[part]);
      }
      write_row(row, values, squares);
    }
  }

  __device__ __forceinline__ bool finishes_last(uint32_t* counters) const {
    __syncthreads();
    if (thread() == 0) {
      __threadfence();
      uint32_t* counter = counters + blockIdx.y * args_.shape.value_heads + head();
      shared_.is_last_block = atomicInc(counter, kBlocksPerHead - 1) == kBlocksPerHead - 1;
      __threadfence();
    }
    __syncthreads();
    return shared_.is_last_block;
  }

  __device__ __forceinline__ void write_row(int row, const float (&values)[UnscaledOutput::kParts],
                                            const float (&squares)[UnscaledOutput::kParts]) const {
    const float factor = rms_factor(squares[0] + squares[1] + squares[2] + squares[3], args_.weights.epsilon);
#pragma unroll
    for (int part = 0; part < UnscaledOutput::kParts; ++part)
      store_bf16<1>(sequence_.out(row) + head() * kDim + part * kWarpSize + lane(),
                    {{__fmul_rn(values[part], factor)}});
  }

  const DeltaNetArgs& args_;
  Memory& shared_;
  DeltaSequence sequence_;
  DeltaColumns columns_;
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    delta_round_kernel(const __grid_constant__ DeltaNetArgs args, uint32_t* counters) {
  extern __shared__ uint4 memory[];
  Block(args, *reinterpret_cast<typename Block::Memory*>(memory)).run(counters);
}

template <int kBlocksPerHead>
void launch_round(const DeltaNetArgs& args, const Queue& queue) {
  using Block = RoundBlock<kBlocksPerHead>;
  launch<sizeof(Shared<Block::kValues>)>(delta_round_kernel<Block>,
                                         dim3(args.shape.value_heads * kBlocksPerHead, args.sequences.count),
                                         Block::kThreads, queue, args, queue.counters);
}

}  // namespace

// Heads are halved if each half can have an SM to itself. That changes no bit of the result.
void run_round(const DeltaNetArgs& args, const Queue& queue) {
  const int heads = args.shape.value_heads * args.sequences.count;
  (2 * heads <= std::min(queue.multiprocessors, kCounters) ? launch_round<2> : launch_round<1>)(args, queue);
}

}  // namespace ampflash::cuda::delta
