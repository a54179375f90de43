// Gated DeltaNet for prefill: the chunked form, on tensor cores, with bf16 operands and an fp32 state.
// kernels/delta_net.h defines the state S, the update u, and the log of tokens that the stored S does not yet include.
//
// The first kernel prepares all chunks in parallel, and writes ChunkKeys and ChunkMixing records to the workspace. The
// second walks a head's chunks in order. With a chunk's tokens as the rows of Q, K, V, U (updates) and O (outputs), and
// the lower-case names from ChunkMixing:
//
//   U^T = (V^T - S K^T diag(decay_from_start)) solve^T
//   O^T = S Q^T diag(decay_from_start) + U^T scores^T
//   S   = S decay_from_start[last] + U^T diag(decay_to_end) K
//
// In this transposed form, each result is the left operand of the next matmul. So a warp keeps 16 rows of S in its
// accumulators throughout, and exchanges nothing with other warps until the output's norm.
#include <cuda_fp16.h>

#include "kernels/cuda/delta_net/tokens.cuh"
#include "kernels/cuda/launch.cuh"

namespace ampflash::cuda::delta {
namespace {

constexpr int kPrepareWarps = 4;
constexpr int kScanThreads = kDim / 16 * kWarpSize;

// Cuts the tokens to compute (those replayed from the log, then the new rows) into chunks of up to kChunk. The state S
// must be stored after token `stored_end` - 1, and is known only at a chunk's end, so one chunk is cut short there.
class Chunks {
 public:
  __device__ Chunks(const DeltaSequence& sequence, int place_in_launch)
      : sequence_(sequence),
        stored_(ceil_div(sequence.stored_end - sequence.first, kChunk)),
        first_record_(sequence.extent.first_row / kChunk +
                      place_in_launch * extra_chunks(sequence.args.cache.table.page_tokens)) {}

  [[nodiscard]] __device__ int count() const {
    return stored_ + ceil_div(sequence_.extent.rows - sequence_.stored_end, kChunk);
  }
  [[nodiscard]] __device__ bool ends_stored_state(int chunk) const { return chunk + 1 == stored_; }
  [[nodiscard]] __device__ int first(int chunk) const {
    return chunk < stored_ ? sequence_.first + chunk * kChunk : sequence_.stored_end + (chunk - stored_) * kChunk;
  }
  [[nodiscard]] __device__ int end(int chunk) const {
    return min(first(chunk) + kChunk, chunk < stored_ ? sequence_.stored_end : sequence_.extent.rows);
  }
  [[nodiscard]] __device__ ChunkKeys* keys(int chunk) const {
    return reinterpret_cast<ChunkKeys*>(sequence_.args.workspace +
                                        (first_record_ + chunk) * chunk_bytes(sequence_.args.shape));
  }
  [[nodiscard]] __device__ ChunkMixing* mixing(int chunk) const {
    return reinterpret_cast<ChunkMixing*>(keys(chunk) + sequence_.args.shape.key_heads);
  }

 private:
  const DeltaSequence& sequence_;
  int stored_;  // how many chunks the stored S will include
  int first_record_;
};

// A warp's 16 x kColumns fp32 accumulators, laid out as mma leaves them.
template <int kColumns>
struct Sums {
  float at[kColumns / 8][4] = {};

  // Calls visit(sum, row, column) for this lane's sums.
  template <typename Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) {
#pragma unroll
    for (int tile = 0; tile < kColumns / 8; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(at[tile][i], lane() / 4 + i / 2 * 8, tile * 8 + lane() % 4 * 2 + i % 2);
    }
  }

  // Columns 16 * step to 16 * step + 15, as a left operand.
  __device__ __forceinline__ void operand(uint32_t (&a)[4], int step) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = narrow_pair(at[2 * step + i / 2][i % 2 * 2], at[2 * step + i / 2][i % 2 * 2 + 1]);
  }

  // Adds a * B^T to the 16 columns from `column` on, where B is the 16 x 16 block of `matrix` at (column, 16 * step).
  template <typename Half, int kStride>
  __device__ __forceinline__ void add_times_transposed(const uint32_t (&a)[4], const Half (*matrix)[kStride],
                                                       int column, int step) {
    uint32_t b[4];
    load_matrices(b, shared_address(&matrix[column + lane() / 16 * 8 + lane() % 8][step * 16 + lane() / 8 % 2 * 8]));
    add<Half>(a, b, column);
  }

  // Adds a * B to the 16 columns from `column` on, where B is the 16 x 16 block of `matrix` at (16 * step, column).
  template <typename Half, int kStride>
  __device__ __forceinline__ void add_times(const uint32_t (&a)[4], const Half (*matrix)[kStride], int column,
                                            int step) {
    uint32_t b[4];
    load_transposed(b, shared_address(&matrix[step * 16 + lane() % 16][column + lane() / 16 * 8]));
    add<Half>(a, b, column);
  }

 private:
  template <typename Half>
  __device__ __forceinline__ void add(const uint32_t (&a)[4], const uint32_t (&b)[4], int column) {
    mma_half<std::is_same_v<Half, Bf16>>(at[column / 8], a, b[0], b[1]);
    mma_half<std::is_same_v<Half, Bf16>>(at[column / 8 + 1], a, b[2], b[3]);
  }
};

struct PrepareMemory {
  // q and k are fp16 rather than bf16, because q.k must be precise: in a head whose state decays fast, a token's output
  // is proportional to its own q.k, and if that is nearly zero, the output's RMSNorm magnifies its rounding error. Both
  // vectors are normalized, so they cannot overflow fp16.
  struct alignas(16) Keys {
    Fp16 q[kChunk][kDim + kPadding];
    Fp16 k[kChunk][kDim + kPadding];
  };

  union {
    Keys keys;
    float lower[kPrepareWarps][kChunk][kChunk];  // each warp's matrix A, defined at ChunkMixing::solve
  };
  float dots[2][kChunk][kChunk + kPadding];  // k_i.k_j, and q_i.k_j
};

// Even warps make the keys and odd warps the queries, each for half of the chunk.
__device__ __forceinline__ void prepare_keys(const DeltaSequence& sequence, int first, int end, int key_head,
                                             PrepareMemory::Keys& shared, ChunkKeys& record) {
  constexpr int kTokens = kChunk / 2;
  const bool is_query = warp() % 2 != 0;
  const int first_token = warp() / 2 * kTokens;
  const int column = ((is_query ? 0 : sequence.args.shape.key_heads) + key_head) * kDim + lane() * kLaneDims;
  const auto taps = load_as<LaneTaps>(sequence.args.weights.convolution + column * kDeltaTaps);
  uint2 inputs[kDeltaHistory + kTokens];
#pragma unroll
  for (int i = 0; i < kDeltaHistory + kTokens; ++i) {
    const int index = first + first_token + i - kDeltaHistory;
    inputs[i] = index < end && sequence.exists(index) ? load_as<uint2>(sequence.inputs(index) + column) : uint2{};
  }
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const int token = first_token + i;
    const float length = first + token >= end ? 0 : is_query ? kDeltaQueryScale : 1;
    const LaneValues values = normalized(convolve(taps, inputs + i), length);
    auto* pairs = reinterpret_cast<__half2*>(&(is_query ? shared.q : shared.k)[token][lane() * kLaneDims]);
    pairs[0] = __floats2half2_rn(values.at[0], values.at[1]);
    pairs[1] = __floats2half2_rn(values.at[2], values.at[3]);
    store_bf16(&(is_query ? record.q : record.k)[token][lane() * kLaneDims], values);
  }
}

__device__ __forceinline__ void multiply_keys(PrepareMemory& shared) {
  const auto* left = (warp() % 2 != 0 ? shared.keys.q : shared.keys.k) + warp() / 2 * 16;
  Sums<kChunk> dots;
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    uint32_t a[4];
    load_matrices(a, shared_address(&left[lane() % 16][step * 16 + lane() / 16 * 8]));
    dots.add_times_transposed(a, shared.keys.k, 0, step);
    dots.add_times_transposed(a, shared.keys.k, 16, step);
  }
  dots.for_each([&](float dot, int row, int column) { shared.dots[warp() % 2][warp() / 2 * 16 + row][column] = dot; });
}

// One warp fills one value head's record. Lane j holds token j's gates, and column j of each matrix.
__device__ __forceinline__ void prepare_mixing(const DeltaSequence& sequence, int first, int end, int head,
                                               PrepareMemory& shared, ChunkMixing& record) {
  const DeltaColumns columns(sequence.args.shape, head);
  float log_decay = 0;
  float beta = 0;
  if (first + lane() < end) {
    const Bf16* gates = sequence.gates(first + lane());
    log_decay = sequence.args.weights.log_decay(head, to_float(gates[columns.a]));
    beta = sigmoid(to_float(gates[columns.b]));
  }
  // A decay of e^-100 already erases the state. Clamping there keeps the prefix sums small, and so precise.
  log_decay = warp_prefix_sum(fmaxf(log_decay, -100));
  record.decay_from_start[lane()] = __expf(log_decay);
  record.decay_to_end[lane()] = __expf(__shfl_sync(kAllLanes, log_decay, kChunk - 1) - log_decay);

  auto& lower = shared.lower[warp()];
  __syncwarp();
#pragma unroll 8
  for (int row = 0; row < kChunk; ++row) {
    const float decay = __expf(fminf(__shfl_sync(kAllLanes, log_decay, row) - log_decay, 0));
    lower[row][lane()] = __shfl_sync(kAllLanes, beta, row) * decay * shared.dots[0][row][lane()];
    store_bf16<1>(&record.scores[row][lane()], {{lane() <= row ? decay * shared.dots[1][row][lane()] : 0}});
  }
  __syncwarp();

  float solved[kChunk];  // this lane's column of ChunkMixing::solve, by forward substitution
#pragma unroll
  for (int row = 0; row < kChunk; ++row) {
    solved[row] = row == lane() ? beta : 0;
#pragma unroll
    for (int earlier = 0; earlier < row; ++earlier) solved[row] -= lower[row][earlier] * solved[earlier];
    store_bf16<1>(&record.solve[row][lane()], {{solved[row]}});
  }
}

__global__ void __launch_bounds__(kPrepareWarps* kWarpSize, 3)
    delta_prepare_kernel(const __grid_constant__ DeltaNetArgs args, int first_sequence) {
  __shared__ PrepareMemory shared;
  const DeltaSequence sequence(args, first_sequence + static_cast<int>(blockIdx.z));
  const Chunks chunks(sequence, static_cast<int>(blockIdx.z));
  const auto key_head = static_cast<int>(blockIdx.x);
  const auto chunk = static_cast<int>(blockIdx.y);
  if (chunk >= chunks.count()) return;
  prepare_keys(sequence, chunks.first(chunk), chunks.end(chunk), key_head, shared.keys, chunks.keys(chunk)[key_head]);
  __syncthreads();
  multiply_keys(shared);
  __syncthreads();
  const int heads = args.shape.value_heads / args.shape.key_heads;
  for (int head = key_head * heads + warp(); head < (key_head + 1) * heads; head += kPrepareWarps)
    prepare_mixing(sequence, chunks.first(chunk), chunks.end(chunk), head, shared, chunks.mixing(chunk)[head]);
}

struct ScanMemory {
  struct Stage {
    ChunkKeys keys;
    ChunkMixing mixing;
    Bf16 v[kDeltaHistory + kChunk][kDim + kPadding];  // before the convolution
  };

  Stage stages[2];
  float out[kChunk][kDim + 4];
};

// A thread block of the second kernel, which carries one value head's S through all chunks of one sequence.
class ScanBlock {
 public:
  __device__ ScanBlock(const DeltaSequence& sequence, ScanMemory& shared)
      : sequence_(sequence),
        chunks_(sequence, static_cast<int>(blockIdx.y)),
        columns_(sequence.args.shape, head()),
        shared_(shared) {}

  __device__ __forceinline__ void run() {
    fetch(0);
    float* stored = sequence_.matrix(head()) + warp() * 16 * kDim;
    if (sequence_.has_stored_matrices())
      state_.for_each([&](float& own, int value, int key) { own = stored[value * kDim + key]; });
    const auto* taps = reinterpret_cast<const Taps*>(sequence_.args.weights.convolution) + columns_.v + warp() * 16;
    taps_[0] = taps[lane() / 4];
    taps_[1] = taps[lane() / 4 + 8];
    for (int chunk = 0; chunk < chunks_.count(); ++chunk) {
      wait_copies<0>();
      __syncthreads();
      if (chunk + 1 < chunks_.count()) fetch(chunk + 1);
      const int index = chunks_.first(chunk) + thread() / kTokenLanes;
      const bool has_row = index >= 0 && index < chunks_.end(chunk);
      const Bf16* gates = sequence_.row_inputs(has_row ? index : 0) + columns_.z;
      uint2 z[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) z[run] = load_as<uint2>(gates + output_value(run));
      advance(shared_.stages[chunk % 2]);
      if (chunks_.ends_stored_state(chunk))
        state_.for_each([&](float own, int value, int key) { stored[value * kDim + key] = own; });
      __syncthreads();
      write_output(has_row ? sequence_.out(index) + head() * kDim : nullptr, z);
    }
    write_log();
  }

 private:
  // For the output's norm, eight lanes share a token.
  static constexpr int kTokenLanes = kScanThreads / kChunk;
  static constexpr int kRuns = kDim / (kTokenLanes * kLaneDims);
  static __device__ int output_value(int run) { return (run * kTokenLanes + lane() % kTokenLanes) * kLaneDims; }
  static __device__ int head() { return static_cast<int>(blockIdx.x); }

  template <typename Record>
  static __device__ __forceinline__ void fetch_record(Record& to, const Record& from) {
#pragma unroll
    for (int first = 0; first < static_cast<int>(sizeof(Record)); first += kScanThreads * 16) {
      if (const int offset = first + thread() * 16; offset < static_cast<int>(sizeof(Record)))
        copy_async(shared_address(&to) + offset, reinterpret_cast<const std::byte*>(&from) + offset);
    }
  }

  __device__ __forceinline__ void fetch(int chunk) const {
    constexpr int kVectors = kDim / kVector;
    ScanMemory::Stage& stage = shared_.stages[chunk % 2];
    fetch_record(stage.keys, chunks_.keys(chunk)[columns_.key_head]);
    fetch_record(stage.mixing, chunks_.mixing(chunk)[head()]);
    const int column = thread() % kVectors * kVector;
    const int first = chunks_.first(chunk) - kDeltaHistory;
    // A short chunk is padded with copies of its last token. Their update gate (beta) is 0, so they leave S unchanged.
    const int last = chunks_.end(chunk) - 1;
    constexpr int kTokensAtOnce = kScanThreads / kVectors;
    if (first >= 0) {  // the usual case: no token comes from the log, whose addresses are slow to compute
#pragma unroll
      for (int pass = 0; pass < ceil_div(kDeltaHistory + kChunk, kTokensAtOnce); ++pass) {
        if (const int token = pass * kTokensAtOnce + thread() / kVectors; token < kDeltaHistory + kChunk)
          copy_async(shared_address(&stage.v[token][column]),
                     sequence_.row_inputs(min(first + token, last)) + columns_.v + column);
      }
    } else {
#pragma unroll 1
      for (int token = thread() / kVectors; token < kDeltaHistory + kChunk; token += kTokensAtOnce) {
        const int index = min(first + token, last);
        copy_async_or_zero(shared_address(&stage.v[token][column]), sequence_.inputs(index) + columns_.v + column,
                           sequence_.exists(index));
      }
    }
    commit_copies();
  }

  // Returns this warp's 16 rows of V^T, after the convolution and SiLU. For tap t, it loads kChunk rows of `stage.v`,
  // from row t on.
  [[nodiscard]] __device__ __forceinline__ Sums<kChunk> values(const ScanMemory::Stage& stage) const {
    Sums<kChunk> sums;
#pragma unroll
    for (int tap = 0; tap < kDeltaTaps; ++tap) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t pairs[4];
        load_transposed(pairs, shared_address(&stage.v[tap + lane()][warp() * 16 + half * 8]));
#pragma unroll
        for (int tile = 0; tile < 4; ++tile) {
          sums.at[tile][2 * half] += taps_[half].at[tap] * widen_pair(pairs[tile]).x;
          sums.at[tile][2 * half + 1] += taps_[half].at[tap] * widen_pair(pairs[tile]).y;
        }
      }
    }
    sums.for_each([](float& sum, int, int) { sum = silu_times(sum, 1); });
    return sums;
  }

  // sums += left * matrix^T, for a lower triangular matrix
  static __device__ __forceinline__ void add_triangular(Sums<kChunk>& sums, const Sums<kChunk>& left,
                                                        const Bf16 (*matrix)[kChunk + kPadding]) {
    uint32_t a[4];
    left.operand(a, 0);
    sums.add_times_transposed(a, matrix, 0, 0);
    sums.add_times_transposed(a, matrix, 16, 0);
    left.operand(a, 1);
    sums.add_times_transposed(a, matrix, 16, 1);
  }

  __device__ __forceinline__ void advance(const ScanMemory::Stage& stage) {
    const ChunkMixing& mixing = stage.mixing;
    Sums<kChunk> predicted;
    Sums<kChunk> out;
    uint32_t a[4];
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      state_.operand(a, step);
#pragma unroll
      for (int token = 0; token < kChunk; token += 16) {
        predicted.add_times_transposed(a, stage.keys.k, token, step);
        out.add_times_transposed(a, stage.keys.q, token, step);
      }
    }
    Sums<kChunk> errors = values(stage);
    predicted.for_each([&](float& sum, int, int token) { sum *= mixing.decay_from_start[token]; });
    out.for_each([&](float& sum, int, int token) { sum *= mixing.decay_from_start[token]; });
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) errors.at[i / 4][i % 4] -= predicted.at[i / 4][i % 4];
    Sums<kChunk> updates;
    add_triangular(updates, errors, mixing.solve);
    add_triangular(out, updates, mixing.scores);

    const float decay = mixing.decay_from_start[kChunk - 1];
    state_.for_each([&](float& own, int, int) { own *= decay; });
    updates.for_each([&](float& sum, int, int token) { sum *= mixing.decay_to_end[token]; });
#pragma unroll
    for (int step = 0; step < kChunk / 16; ++step) {
      updates.operand(a, step);
#pragma unroll
      for (int key = 0; key < kDim; key += 16) state_.add_times(a, stage.keys.k, key, step);
    }
    out.for_each([&](float sum, int value, int token) { shared_.out[token][warp() * 16 + value] = sum; });
  }

  // Applies the gated RMSNorm to the output of this thread's token. `destination` is null for a token that has no
  // output: a logged one, or padding.
  __device__ __forceinline__ void write_output(Bf16* destination, const uint2 (&z)[kRuns]) const {
    LaneValues out[kRuns];
    float squares = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      out[run] = load_as<LaneValues>(&shared_.out[thread() / kTokenLanes][output_value(run)]);
      squares = dot(out[run], out[run], squares);
    }
    squares = warp_reduce<kTokenLanes>(squares, Sum{});
    if (destination == nullptr) return;
    const float factor = rms_factor(squares, sequence_.args.weights.epsilon);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto gains = load_as<LaneValues>(sequence_.args.weights.norm + output_value(run));
      const LaneValues gates = widen(z[run]);
#pragma unroll
      for (int i = 0; i < kLaneDims; ++i)
        out[run].at[i] = silu_times(gates.at[i], out[run].at[i] * factor * gains.at[i]);
      store_bf16(destination + output_value(run), out[run]);
    }
  }

  // Copies the rows that later calls need into the log. The log is a ring, so this may overwrite entries that this call
  // reads, and must come last. It cannot disturb other blocks: only this block reads this head's v, and the logged q, k
  // and gates are read only by the first kernel, which has finished.
  __device__ __forceinline__ void write_log() const {
    for (int row = sequence_.first_logged_row() + warp(); row < sequence_.extent.rows;
         row += kScanThreads / kWarpSize) {
      Bf16* entry = sequence_.log_entry(row);
      const auto copy = [&](int column) {
        store_as(entry + column + lane() * kLaneDims,
                 load_as<uint2>(sequence_.row_inputs(row) + column + lane() * kLaneDims));
      };
      copy(columns_.v);
      if (columns_.is_first_of_key_head) {
        copy(columns_.q);
        copy(columns_.k);
      }
      const int gate = lane() == 0 ? columns_.a : columns_.b;
      if (lane() < 2) entry[sequence_.args.shape.channels() + gate] = sequence_.gates(row)[gate];
    }
  }

  const DeltaSequence& sequence_;
  Chunks chunks_;
  DeltaColumns columns_;
  ScanMemory& shared_;
  Sums<kDim> state_;
  Taps taps_[2];
};

__global__ void __launch_bounds__(kScanThreads, 1)
    delta_scan_kernel(const __grid_constant__ DeltaNetArgs args, int first_sequence) {
  extern __shared__ uint4 memory[];
  const DeltaSequence sequence(args, first_sequence + static_cast<int>(blockIdx.y));
  ScanBlock(sequence, *reinterpret_cast<ScanMemory*>(memory)).run();
}

}  // namespace

void run_prefill(const DeltaNetArgs& args, const Queue& queue) {
  const int chunks = args.sequences.max_rows / kChunk + extra_chunks(args.cache.table.page_tokens);
  for (int first = 0; first < args.sequences.count; first += kSequencesAtOnce) {
    const int count = std::min(kSequencesAtOnce, args.sequences.count - first);
    launch(delta_prepare_kernel, dim3(args.shape.key_heads, chunks, count), kPrepareWarps * kWarpSize, queue, args,
           first);
    launch<sizeof(ScanMemory)>(delta_scan_kernel, dim3(args.shape.value_heads, count), kScanThreads, queue, args,
                               first);
  }
}

}  // namespace ampflash::cuda::delta
