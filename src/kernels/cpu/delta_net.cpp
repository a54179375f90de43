// Gated DeltaNet (see kernels/delta_net.h) on the CPU. Both prefill and decoding rounds go token by token.
#include <array>
#include <bit>
#include <cmath>
#include <numeric>
#include <vector>

#include "kernels/activations.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/vectorised.h"
#include "kernels/delta_sequence.h"

namespace ampflash::cpu {
namespace {

constexpr int kDim = kDeltaHeadDim;
using Vector = std::array<float, kDim>;
// The state matrix S as [key][value], the transpose of how it is stored. The inner loops then run over values, and
// vectorise without a sum across SIMD lanes.
using State = std::vector<Vector>;

float sum_of_squares(const Vector& vector) {
  return std::inner_product(vector.begin(), vector.end(), vector.begin(), 0.0F);
}

void normalize(Vector& vector, float length) {
  const float factor = length / std::sqrt(sum_of_squares(vector) + kDeltaL2Epsilon);
  for (float& value : vector) value *= factor;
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

// Computes one value head of one sequence. It ignores `input_sums` and `gate_sums`, because the CPU's matmuls never
// write split-K partial sums.
class Head {
 public:
  Head(const DeltaSequence& sequence, int head)
      : sequence_(sequence), weights_(sequence.args.weights), head_(head), columns_(sequence.args.shape, head) {}

  void run() const {
    float* stored = sequence_.matrix(head_);
    State state(kDim);
    if (sequence_.has_stored_matrices()) {
      for (int cell = 0; cell < kDim * kDim; ++cell) state[cell % kDim][cell / kDim] = stored[cell];
    }
    std::vector<State> after_row;
    for (int index = sequence_.first; index < sequence_.extent.rows; ++index) {
      if (parent(index) != index - 1) state = after_row[parent(index)];
      const Vector out = advance(state, token(index));
      if (index >= 0) write_output(index, out);
      if (index >= 0 && is_tree()) after_row.push_back(state);
      if (index + 1 != sequence_.stored_end) continue;
      for (int cell = 0; cell < kDim * kDim; ++cell) stored[cell] = state[cell % kDim][cell / kDim];
    }
  }

 private:
  [[nodiscard]] bool is_tree() const { return sequence_.args.ancestors != nullptr; }

  [[nodiscard]] int parent(int index) const {
    return index > 0 && is_tree() ? 31 - std::countl_zero((sequence_.path(index) & low_bits(index)) | 1U) : index - 1;
  }

  [[nodiscard]] Vector convolve(int index, int first_channel) const {
    Vector sums{};
    for (int tap = kDeltaTaps - 1; tap >= 0 && sequence_.exists(index); --tap, index = parent(index)) {
      const Bf16* inputs = sequence_.inputs(index) + first_channel;
      for (int dim = 0; dim < kDim; ++dim)
        sums[dim] += weights_.convolution[(first_channel + dim) * kDeltaTaps + tap] * to_float(inputs[dim]);
    }
    for (float& sum : sums) sum = gated(Epilogue::kGatedSilu, sum, 1);
    return sums;
  }

  [[nodiscard]] Token token(int index) const {
    const Bf16* gates = sequence_.gates(index);
    Token token{convolve(index, columns_.q), convolve(index, columns_.k), convolve(index, columns_.v),
                std::exp(weights_.log_decay(head_, to_float(gates[columns_.a]))),
                1 / (1 + std::exp(-to_float(gates[columns_.b])))};
    normalize(token.q, kDeltaQueryScale);
    normalize(token.k, 1);
    return token;
  }

  void write_output(int index, const Vector& out) const {
    const float scale = 1 / std::sqrt(sum_of_squares(out) / kDim + weights_.epsilon);
    const Bf16* z = sequence_.inputs(index) + columns_.z;
    Bf16* destination = sequence_.out(index) + head_ * kDim;
    for (int dim = 0; dim < kDim; ++dim)
      destination[dim] = to_bf16(gated(Epilogue::kGatedSilu, to_float(z[dim]), out[dim] * scale * weights_.norm[dim]));
  }

  const DeltaSequence& sequence_;
  const DeltaNetWeights& weights_;
  int head_;
  DeltaColumns columns_;
};

}  // namespace

void delta_net(const DeltaNetArgs& args, ThreadPool& threads) {
  const DeltaNetShape& shape = args.shape;
  for (int number = 0; number < args.sequences.count; ++number) {
    const DeltaSequence sequence(args, number);
    threads.for_each(shape.value_heads, [&](int64_t head) { Head(sequence, static_cast<int>(head)).run(); });
    for (int index = sequence.first_logged_row(); index < sequence.extent.rows; ++index) {
      Bf16* gates = std::copy_n(sequence.inputs(index), shape.channels(), sequence.log_entry(index));
      std::copy_n(sequence.gates(index), shape.gate_width(), gates);
    }
  }
}

}  // namespace ampflash::cpu
