// Gated DeltaNet on the CPU, token by token, for prefill as for rounds.
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "kernels/cpu/operations.h"
#include "kernels/cpu/vectorised.h"

namespace ampflash::cpu {
namespace {

constexpr int kDim = kDeltaHeadDim;
using Vector = std::array<float, kDim>;
using State = std::vector<Vector>;  // [key][value], the stored matrix transposed, so that the loops need no reduction

float silu(float x) { return x / (1 + std::exp(-x)); }

void normalize(Vector& vector, float scale) {
  float squares = 0;
  for (const float value : vector) squares += value * value;
  for (float& value : vector) value *= scale / std::sqrt(squares + kDeltaL2Epsilon);
}

struct Token {
  Vector q;
  Vector k;
  Vector v;
  float decay;
  float beta;
};

// Advances `state` by one token, and returns S q.
AMPFLASH_VECTORISED Vector advance(State& state, const Token& token) {
  Vector update{};
  for (int key = 0; key < kDim; ++key) {
    for (int value = 0; value < kDim; ++value) update[value] += state[key][value] * token.k[key];
  }
  for (int value = 0; value < kDim; ++value)
    update[value] = token.beta * (token.v[value] - token.decay * update[value]);
  Vector out{};
  for (int key = 0; key < kDim; ++key) {
    for (int value = 0; value < kDim; ++value) {
      state[key][value] = token.decay * state[key][value] + update[value] * token.k[key];
      out[value] += state[key][value] * token.q[key];
    }
  }
  return out;
}

// One sequence's share of a call. An "index" counts from its first row, so logged tokens have negative ones.
class SequenceRun {
 public:
  SequenceRun(const DeltaNetArgs& args, int sequence)
      : args_(args),
        extent_(sequence_extent(args.sequences, sequence)),
        advance_(args.advances[sequence]),
        matrices_(reinterpret_cast<float*>(args.cache.state(sequence))),
        log_(reinterpret_cast<Bf16*>(args.cache.state(sequence) + args.shape.matrix_bytes())) {}

  void run_head(int head) const {
    float* stored = matrices_ + int64_t{head} * kDim * kDim;
    State state(kDim);
    for (int cell = 0; advance_.from > 0 && cell < kDim * kDim; ++cell) state[cell % kDim][cell / kDim] = stored[cell];
    std::vector<State> after_row;
    for (int index = advance_.from - extent_.prefix(); index < extent_.rows; ++index) {
      if (parent(index) != index - 1) state = after_row[parent(index)];
      const Vector out = advance(state, token(index, head));
      if (index >= 0) write_output(index, head, out);
      if (index >= 0 && args_.ancestors != nullptr) after_row.push_back(state);
      if (extent_.prefix() + index + 1 != advance_.to) continue;
      for (int cell = 0; cell < kDim * kDim; ++cell) stored[cell] = state[cell % kDim][cell / kDim];
    }
  }

  void write_log() const {
    for (int index = std::max(0, advance_.to - kDeltaHistory - extent_.prefix()); index < extent_.rows; ++index) {
      for (int column = 0; column < args_.shape.log_width(); ++column) entry(index)[column] = input(index, column);
    }
  }

 private:
  [[nodiscard]] int64_t row(int index) const { return extent_.first_row + index; }
  [[nodiscard]] int input_width() const { return args_.shape.channels() + args_.shape.value_width(); }

  [[nodiscard]] int parent(int index) const {
    if (index <= 0 || args_.ancestors == nullptr) return index - 1;
    return std::max<int>(1, std::bit_width(args_.ancestors[row(index)] & low_bits(index))) - 1;
  }

  [[nodiscard]] Bf16* entry(int index) const {
    return log_ + int64_t{(extent_.prefix() + index) % args_.cache.table.page_tokens} * args_.shape.log_width();
  }

  // One column of a token's log entry. The CPU's matmuls leave no split-K partial sums.
  [[nodiscard]] Bf16 input(int index, int column) const {
    if (index < 0) return extent_.prefix() + index < 0 ? Bf16{} : entry(index)[column];
    const int gate = column - args_.shape.channels();
    return gate < 0 ? args_.inputs[row(index) * input_width() + column]
                    : args_.gates[row(index) * args_.shape.gate_width() + gate];
  }

  [[nodiscard]] Vector convolve(int index, int first_channel) const {
    Vector sums{};
    for (int tap = kDeltaTaps - 1; tap >= 0; --tap, index = parent(index)) {
      for (int dim = 0; dim < kDim; ++dim) {
        const int channel = first_channel + dim;
        sums[dim] += args_.weights.convolution[channel * kDeltaTaps + tap] * to_float(input(index, channel));
      }
    }
    for (float& sum : sums) sum = silu(sum);
    return sums;
  }

  [[nodiscard]] Token token(int index, int head) const {
    const DeltaNetShape& shape = args_.shape;
    const int key_head = head / (shape.value_heads / shape.key_heads);
    const float a = to_float(input(index, shape.channels() + head));
    const float b = to_float(input(index, shape.channels() + shape.value_heads + head));
    Token token{convolve(index, key_head * kDim), convolve(index, (shape.key_heads + key_head) * kDim),
                convolve(index, (2 * shape.key_heads + head) * kDim), std::exp(args_.weights.log_decay(head, a)),
                1 / (1 + std::exp(-b))};
    normalize(token.q, kDeltaQueryScale);
    normalize(token.k, 1);
    return token;
  }

  void write_output(int index, int head, const Vector& out) const {
    float squares = 0;
    for (const float value : out) squares += value * value;
    const float scale = 1 / std::sqrt(squares / kDim + args_.weights.epsilon);
    const Bf16* z = args_.inputs + row(index) * input_width() + args_.shape.channels() + int64_t{head} * kDim;
    Bf16* destination = args_.out + row(index) * args_.shape.value_width() + int64_t{head} * kDim;
    for (int dim = 0; dim < kDim; ++dim)
      destination[dim] = to_bf16(out[dim] * scale * args_.weights.norm[dim] * silu(to_float(z[dim])));
  }

  const DeltaNetArgs& args_;
  SequenceExtent extent_;
  StateAdvance advance_;
  float* matrices_;
  Bf16* log_;
};

}  // namespace

void delta_net(const DeltaNetArgs& args, ThreadPool& threads) {
  const int heads = args.shape.value_heads;
  threads.for_each(int64_t{args.sequences.count} * heads, [&](int64_t task) {
    SequenceRun(args, static_cast<int>(task / heads)).run_head(static_cast<int>(task % heads));
  });
  for (int sequence = 0; sequence < args.sequences.count; ++sequence) SequenceRun(args, sequence).write_log();
}

}  // namespace ampflash::cpu
