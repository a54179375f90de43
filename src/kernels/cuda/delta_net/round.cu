// Gated DeltaNet for a decoding round. The stored state S lags behind the sequence, and a log holds the inputs of the
// tokens since (see kernels/delta_net.h). The kernel replays those tokens, then verifies a draft tree, with one read
// and at most one write of S. Logged tokens have negative indices, and the tree's rows count from 0.
//
// Each token updates S by:  u = beta * (v - decay * S k);  S = decay * S + u k^T. Its gates give decay and beta.
//
// The rows of S (one for each value dimension) evolve independently, so a warp keeps eight of them in registers and
// runs the recurrence token by token in fp32. Every token therefore sees the same arithmetic, whether it is decoded
// alone, verified in a tree or replayed. The chunked form would be cheaper, but its bits depend on where a chunk
// starts.
#include "kernels/cuda/delta_net/state_slice.cuh"
#include "kernels/cuda/grid_barrier.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/partial_sums.cuh"

namespace ampflash::cuda::delta {
namespace {

constexpr int kTileTokens = 36;  // how many tokens fit in shared memory; a longer log is replayed in several tiles

// The shared memory of a block, which computes kValues of one head's kDim value dimensions.
template <int kValues>
struct Shared {
  float k[kTileTokens][kDim];
  float q[kMaxTreeRows][kDim];
  float v[kTileTokens][kValues];  // each token's v, until predict() replaces it by u = beta * (v - decay * S k)
  union {
    Bf16 inputs[kDeltaHistory + kTileTokens][2 * kDim + kValues];  // k, q and v before the convolution
    float recalled[kMaxTreeRows][kValues];                         // S q, with S from before the row's own update
  };
  Bf16 z[kMaxTreeRows][kValues];
  float decay[kTileTokens];
  float beta[kTileTokens];
  float gains[kValues];
  uint32_t ancestors[kMaxTreeRows];  // for each row, a bit mask of its ancestors, without the row itself
  int order[kMaxTreeRows];           // the rows, in the order in which they are verified
};

// Loads eight inputs that a matmul left as split-K partial sums. The constructor starts loading the first kAhead
// partial sums, and sum() loads any others. A large matmul leaves at most kAhead, and loading all PartialSums::kMost
// early would need too many registers.
class PendingInputs {
 public:
  __device__ PendingInputs(const Bf16* source, const PartialSums& layout) : source_(source), first_(source, layout) {}

  [[nodiscard]] __device__ __forceinline__ Pack<float, kVector> sum(const PartialSums& layout) const {
    auto sums = first_.sum();
#pragma unroll 1
    for (int index = kAhead; index < layout.count; ++index) {
      const auto term = PendingSum<kVector, 1>(source_ + index * layout.stride, {}).sum();
#pragma unroll
      for (int i = 0; i < kVector; ++i) sums.at[i] += term.at[i];
    }
    return sums;
  }

 private:
  static constexpr int kAhead = 4;

  const Bf16* source_;
  PendingSum<kVector, kAhead> first_;
};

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
    if (thread() < kValues / 4)
      copy_async(shared_address(shared_.gains + 4 * thread()), args_.weights.norm + first_value() + 4 * thread());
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
  static __device__ int own_values() { return warp() * kWarpValues + StateSlice::first_row(); }
  [[nodiscard]] __device__ int rows() const { return sequence_.extent.rows; }

  [[nodiscard]] __device__ UnscaledOutput* unscaled(int row) const {
    return reinterpret_cast<UnscaledOutput*>(args_.workspace) +
           (sequence_.extent.first_row + row) * args_.shape.value_heads + head();
  }

  // Maps a column of Shared::inputs to its column in DeltaNetArgs::inputs. Column 2 * kDim + kValues + i stands for
  // column i of Shared::z.
  [[nodiscard]] __device__ int input_column(int column) const {
    if (column < 2 * kDim) return column < kDim ? columns_.k + column : columns_.q + column - kDim;
    column -= 2 * kDim;
    return first_value() + (column < kValues ? columns_.v + column : columns_.z + column - kValues);
  }

  // Fills Shared::order. Siblings come together, and their parents are in depth-first order, so that verify_tree()
  // seldom has to restart from the committed S. Sorting the rows by their bit-reversed ancestor masks gives that order.
  __device__ __forceinline__ void order_rows() const {
    const uint32_t key = __brev(shared_.ancestors[lane()]);
    int place = 0;
#pragma unroll 4
    for (int other = 0; other < rows(); ++other) {
      const uint32_t other_key = __shfl_sync(kAllLanes, key, other);
      place += other_key < key || (other_key == key && other < lane()) ? 1 : 0;
    }
    if (lane() < rows()) shared_.order[place] = lane();
  }

  // Puts q, k, v, decay and beta of tokens `first` to `end` - 1 in shared memory. Those that are rows of the tree are
  // also written to the log.
  __device__ __forceinline__ void prepare_tile(int first, int end) const {
    // A warp makes k if `part` is 0, v if it is 1, and q if it is 2. q comes last, and so gets the fewest warps,
    // because logged tokens need no q.
    const int part = warp() % 3;
    const int column = (part == 0   ? 0
                        : part == 1 ? 2 * kDim
                                    : kDim) +
                       lane() * kLaneDims % (part == 1 ? kValues : kDim);
    const auto taps = load_as<LaneTaps>(args_.weights.convolution + input_column(column) * kDeltaTaps);
    // The loads of the tree mask and the gates start here, so that their latency overlaps that of fetch_rows().
    const bool loads_tree = warp() == kWarps - 1;
    const uint32_t path = loads_tree && lane() < rows() ? sequence_.path(lane()) : 0;
    const int gated_index = min(first + thread() / 2, end - 1);
    const int gate_column = thread() % 2 == 0 ? columns_.a : columns_.b;
    const PendingSum<1, PartialSums::kMost> gate(sequence_.gates(gated_index) + gate_column,
                                                 gated_index < 0 ? PartialSums{} : args_.gate_sums);
    if (thread() == 0) prefetch_l2(args_.weights.decay_rates + head());
    if (thread() == 0) prefetch_l2(args_.weights.decay_biases + head());
    fetch_logged(first, min(end, 0));
    if (end > 0) fetch_rows(first);
    if (loads_tree) shared_.ancestors[lane()] = path & low_bits(lane());
    if (thread() / 2 < end - first) store_gate(gated_index, first, gate_column, gate.sum().at[0]);
    wait_copies<0>();
    __syncthreads();

    if (loads_tree) order_rows();
    convolve_tile(taps, first, end, part, column);
    __syncthreads();
  }

  // `part` is 0 if this warp makes k, 1 for v and 2 for q. `column` is this lane's first column in Shared::inputs.
  __device__ __forceinline__ void convolve_tile(const LaneTaps& taps, int first, int end, int part, int column) const {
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

  // Adds up the split-K partial sums of the rows' inputs, and writes them to shared memory and the log. Both copies are
  // rounded to bf16, so that a later replay sees the same values.
  __device__ __forceinline__ void fetch_rows(int first) const {
    constexpr int kInputs = 2 * kDim + kValues;
    constexpr int kVectors = (kInputs + kValues) / kVector;
    const int tasks = rows() * kVectors;
    const auto start = [&](int task) {
      task = min(task, tasks - 1);
      return PendingInputs(sequence_.row_inputs(task / kVectors) + input_column(task % kVectors * kVector),
                           args_.input_sums);
    };
    const auto finish = [&](int task, const PendingInputs& pending) {
      if (task >= tasks) return;
      const int row = task / kVectors;
      const int column = task % kVectors * kVector;
      const auto sums = pending.sum(args_.input_sums);
      store_bf16(
          column < kInputs ? &shared_.inputs[kDeltaHistory + row - first][column] : &shared_.z[row][column - kInputs],
          sums);
      const bool logs_keys = columns_.is_first_of_key_head && first_value() == 0;
      if (column < kInputs && (column >= 2 * kDim || logs_keys))
        store_bf16(sequence_.log_entry(row) + input_column(column), sums);
    };
    // Half-head blocks have fewer threads and so more registers for each, enough to keep three loads in flight.
    constexpr int kAtOnce = kBlocksPerHead == 1 ? 1 : 3;
    for (int task = thread(); task < tasks; task += kAtOnce * kThreads) {
      if constexpr (kAtOnce == 1) {
        finish(task, start(task));
      } else {
        const PendingInputs pending[] = {start(task), start(task + kThreads), start(task + 2 * kThreads)};
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) finish(task + i * kThreads, pending[i]);
      }
    }
  }

  __device__ __forceinline__ void store_gate(int index, int first, int column, float sum) const {
    const Bf16 gate{static_cast<uint16_t>(narrow_pair(sum, 0))};
    if (column == columns_.a) {
      shared_.decay[index - first] = expf(args_.weights.log_decay(head(), to_float(gate)));
    } else {
      shared_.beta[index - first] = sigmoid(to_float(gate));
    }
    if (index >= 0 && first_value() == 0) sequence_.log_entry(index)[args_.shape.channels() + column] = gate;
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
    const int value = own_values() + StateSlice::summed_row();
    const bool has_key_sum = StateSlice::has_sum(0);
    const float decay = shared_.decay[token];
    const float beta = shared_.beta[token];
    const float v = has_key_sum ? shared_.v[token][value] : 0;
    const float sum = state.times<kIsRow>(shared_.k[token], shared_.q[row]);
    if (has_key_sum) shared_.v[token][value] = __fmul_rn(beta, fmaf(-decay, sum, v));
    if (kIsRow && StateSlice::has_sum(1)) shared_.recalled[row][value] = sum;
    __syncwarp();
  }

  __device__ __forceinline__ void update(StateSlice& state, int token) const {
    state.update(shared_.decay[token], &shared_.v[token][own_values()], shared_.k[token]);
  }

  // Runs predict() for each row. That needs S with only the row's ancestors applied, so a leaf's update is never
  // applied. `committed` is S after the log's replay, and `root` is row 0's index in Shared::k and Shared::v.
  __device__ __forceinline__ void verify_tree(const StateSlice& committed, int root) const {
    StateSlice state = committed;
    uint32_t applied = 0;  // the rows that `state` includes
    int next_row = 0;
    uint32_t next_ancestors = 0;
    for (int place = 0; place < rows(); ++place) {
      const int row = next_row;
      const uint32_t ancestors = next_ancestors;
      next_row = shared_.order[min(place + 1, rows() - 1)];
      if ((applied & ~ancestors) != 0) {
        state = committed;
        applied = 0;
      }
      for (uint32_t missing = ancestors & ~applied; missing != 0; missing &= missing - 1)
        update(state, root + __ffs(static_cast<int>(missing)) - 1);
      applied = ancestors;
      next_ancestors = shared_.ancestors[next_row];
      predict<true>(state, root + row, row);
    }
  }

  // Writes each row's output: the gated RMSNorm of decay * S q + u (k.q). That sum equals S q after the row's own
  // update, without computing the update. The norm spans the whole head, so if two blocks share a head, each leaves its
  // half in the workspace, and the last to finish normalizes both halves.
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
        values[part] = silu_times(to_float(shared_.z[row][value]), out * shared_.gains[value]);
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
      if (arrives_last(counters[blockIdx.y * args_.shape.value_heads + head()], kBlocksPerHead)) scale_outputs();
    }
  }

  __device__ __forceinline__ void scale_outputs() const {
    constexpr int kAtOnce = 2;
    for (int row = warp(); row < rows(); row += kAtOnce * kWarps) {
      float values[kAtOnce][UnscaledOutput::kParts];
      float squares[kAtOnce][UnscaledOutput::kParts];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const UnscaledOutput* parts = unscaled(min(row + i * kWarps, rows() - 1));
#pragma unroll
        for (int part = 0; part < UnscaledOutput::kParts; ++part) {
          values[i][part] = __ldcg(&parts->values[part * kWarpSize + lane()]);
          squares[i][part] = __ldcg(&parts->squares[part]);
        }
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (row + i * kWarps < rows()) write_row(row + i * kWarps, values[i], squares[i]);
      }
    }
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
  Block(args, *reinterpret_cast<Shared<Block::kValues>*>(memory)).run(counters);
}

template <int kBlocksPerHead>
void launch_round(const DeltaNetArgs& args, const Queue& queue) {
  using Block = RoundBlock<kBlocksPerHead>;
  launch<sizeof(Shared<Block::kValues>)>(delta_round_kernel<Block>,
                                         dim3(args.shape.value_heads * kBlocksPerHead, args.sequences.count),
                                         Block::kThreads, queue, args, queue.counters);
}

}  // namespace

// Splits each head between two blocks if every block can then have an SM to itself. With a single row, the gain would
// not repay combining the two halves for the norm. The result has the same bits either way.
void run_round(const DeltaNetArgs& args, const Queue& queue) {
  const int heads = args.shape.value_heads * args.sequences.count;
  const bool halves = args.sequences.max_rows > 1 && 2 * heads <= std::min(queue.multiprocessors, kCounters);
  (halves ? launch_round<2> : launch_round<1>)(args, queue);
}

}  // namespace ampflash::cuda::delta
