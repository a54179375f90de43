// The CPU operations that work on one row at a time: embedding, add and norm, RoPE, and the sum across ranks.
#include <algorithm>
#include <array>
#include <cmath>
#include <span>

#include "kernels/cpu/attention_codecs.h"
#include "kernels/cpu/operations.h"
#include "kernels/hadamard.h"

namespace ampflash::cpu {
namespace {

void widen(const Bf16* source, const PartialSums& partial_sums, std::span<float> values) {
  std::ranges::fill(values, 0.0F);
  for (int partial_sum = 0; partial_sum < partial_sums.count; ++partial_sum, source += partial_sums.stride) {
    for (size_t i = 0; i < values.size(); ++i) values[i] += to_float(source[i]);
  }
}

void narrow(std::span<const float> values, Bf16* destination) { std::ranges::transform(values, destination, to_bf16); }

void rms_norm(std::span<float> values, const float* weights, float epsilon) {
  std::array<float, 8> squares{};  // independent sums let the loop be vectorised
  for (size_t i = 0; i < values.size(); i += squares.size()) {
    for (size_t lane = 0; lane < squares.size(); ++lane) squares[lane] += values[i + lane] * values[i + lane];
  }
  float total = 0;
  for (const float square : squares) total += square;
  const float factor = 1 / std::sqrt(total / static_cast<float>(values.size()) + epsilon);
  for (size_t i = 0; i < values.size(); ++i) values[i] *= factor * (weights != nullptr ? weights[i] : 1);
}

void apply_hadamard(std::span<float> values) {
  for (size_t first = 0; first < values.size(); first += kHadamardDims)
    hadamard_butterflies<kHadamardDims>(&values[first]);
  for (float& value : values) value *= kHadamardGain;
}

class RowRope {
 public:
  RowRope(const RopeArgs& args, int sequence, int row)
      : args_(args), half_(args.head_dim / 2), sequence_(sequence), row_(row) {
    const SequenceExtent extent = sequence_extent(args.sequences, sequence);
    const int index = row - extent.first_row;
    slot_ = extent.prefix() + index;
    const int32_t* axes = args.positions.axes;
    const int own = args.position(sequence, extent, index);
    for (int pair = 0; pair < half_; ++pair) {
      const int position = axes != nullptr ? axes[own * kRopeAxes + pair % kRopeAxes] : own;
      const float angle = static_cast<float>(position) * args.frequencies[pair];
      const float magnitude = args.frequencies[pair] != 0 ? args.magnitude : 1;
      cosines_[pair] = std::cos(angle) * magnitude;
      sines_[pair] = std::sin(angle) * magnitude;
    }
  }

  void update_query(int head) {
    const std::span<float> values = load_with_rope(args_.q, head, args_.q_norm);
    if (args_.cache.compact_keys) {
      for (int dim = 0; dim < args_.head_dim; ++dim)
        values[dim] *= dim % half_ < kCompactKeyPairs ? 1 : args_.k_norm[dim];
    }
    if (hadamard_keys(args_.cache)) apply_hadamard(values);
    narrow(values, args_.q + offset(head));
  }

  void store_key(int head) {
    const std::span<float> values = load_with_rope(args_.k, head, args_.k_norm);
    const int pairs = args_.cache.compact_keys ? kCompactKeyPairs : half_;
    if (pairs < half_) std::ranges::copy(values.subspan(half_, pairs), values.begin() + pairs);
    if (hadamard_keys(args_.cache)) apply_hadamard(values.first(2 * pairs));
    store(args_.cache.k, args_.cache.k_scales, head, values.first(2 * pairs));
  }

  void store_value(int head) {
    const std::span<float> values = load(args_.v, head);
    if (args_.normalise_values) rms_norm(values, nullptr, args_.epsilon);
    if (hadamard_values(args_.cache)) apply_hadamard(values);
    store(args_.cache.v, args_.cache.v_scales, head, values);
  }

 private:
  [[nodiscard]] int64_t offset(int64_t head) const { return row_ * args_.row_stride + head * args_.head_dim; }

  void store(const PagedTensor& tensor, const PagedScales& scales, int head, std::span<const float> values) const {
    std::array<uint16_t, kMaxHeadDim> halves{};
    std::ranges::transform(values, halves.begin(), [](float value) { return to_bf16(value).bits; });
    const CachedToken place(args_.cache.table, sequence_, slot_);
    write_cached(tensor, scales, args_.cache.codec, HalfType::kBf16, {place.page, place.token, head},
                 std::span(halves).first(values.size()));
  }

  std::span<float> load(const Bf16* tensor, int head) {
    const std::span<float> values(head_.data(), args_.head_dim);
    widen(tensor + offset(head), args_.partial_sums, values);
    return values;
  }

  std::span<float> load_with_rope(const Bf16* tensor, int head, const float* norm) {
    const std::span<float> values = load(tensor, head);
    if (norm != nullptr) rms_norm(values, norm, args_.epsilon);
    for (int pair = 0; pair < half_; ++pair) {
      const float low = values[pair];
      const float high = values[half_ + pair];
      values[pair] = low * cosines_[pair] - high * sines_[pair];
      values[half_ + pair] = high * cosines_[pair] + low * sines_[pair];
    }
    return values;
  }

  const RopeArgs& args_;
  int half_;
  int sequence_;
  int row_;
  int slot_;
  std::array<float, kMaxHeadDim / 2> cosines_{};
  std::array<float, kMaxHeadDim / 2> sines_{};
  std::array<float, kMaxHeadDim> head_{};
};

}  // namespace

void embed(const EmbedArgs& args, ThreadPool& /*threads*/) {
  Bf16* out = args.out;
  for (int row = 0; row < args.rows; ++row) {
    for (int input = 0; input < args.table.inputs; ++input) *out++ = to_bf16(embedded_value(args, row, input));
  }
}

void add_norm(const AddNormArgs& args, ThreadPool& threads) {
  threads.for_each(args.rows, [&](int64_t row) {
    std::array<float, kMaxHiddenSize> storage;
    const std::span<float> values(storage.data(), args.width);
    float* residual = args.residual + row * args.width;
    widen(args.branch + row * args.width, args.partial_sums, values);
    if (args.branch_norm != nullptr) rms_norm(values, args.branch_norm, args.epsilon);
    if (args.starts_stream) std::fill_n(residual, args.width, 0.0F);
    for (int i = 0; i < args.width; ++i) values[i] = residual[i] = (residual[i] + values[i]) * args.scale;
    if (args.tap != nullptr) narrow(values, args.tap + row * args.tap_stride);
    rms_norm(values, args.next_norm, args.epsilon);
    narrow(values, args.normed + row * args.width);
  });
}

void rope(const RopeArgs& args, ThreadPool& threads) {
  const std::span<const int32_t> ends(args.sequences.row_starts + 1, args.sequences.count);
  threads.for_each(ends.back(), [&](int64_t row) {
    const auto sequence = std::ranges::upper_bound(ends, row) - ends.begin();
    RowRope row_rope(args, static_cast<int>(sequence), static_cast<int>(row));
    for (int head = 0; head < args.heads; ++head) row_rope.update_query(head);
    for (int head = 0; head < args.kv_heads; ++head) {
      row_rope.store_key(head);
      row_rope.store_value(head);
    }
  });
}

void sum_parts(const SumPartsArgs& args, ThreadPool& /*threads*/) {
  const std::span parts(args.parts.data(), args.part_count);
  for (int64_t i = 0; i < args.size; ++i) {
    float sum = 0;
    for (const Bf16* part : parts) sum += to_float(part[i]);
    for (Bf16* part : parts) part[i] = to_bf16(sum);
  }
}

}  // namespace ampflash::cpu
