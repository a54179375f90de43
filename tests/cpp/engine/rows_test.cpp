// The kernels that work row by row between the matmuls: norms, RoPE with its cache writes, gates and copies.
#include <algorithm>
#include <bit>
#include <cmath>

#include "cache/layout.h"
#include "every_backend.h"
#include "kernels/cpu/attention_codecs.h"
#include "models/pass.h"
#include "references.h"

namespace ampflash::testing {
namespace {

using Row = std::vector<double>;

// Adds up the split-K partial sums of the `size` elements from `first` on.
Row added_up(const std::vector<Bf16>& terms, const PartialSums& partial_sums, size_t first, int size) {
  Row row(size);
  for (int i = 0; i < partial_sums.count * size; ++i)
    row[i % size] += to_float(terms[first + i / size * partial_sums.stride + i % size]);
  return row;
}

Row rotated(const Row& row, const std::vector<float>& frequencies, int position, double magnitude) {
  Row out(row.size());
  const size_t half = frequencies.size();
  for (size_t j = 0; j < half; ++j) {
    const double angle = static_cast<float>(position) * frequencies[j];  // in fp32, as transformers has it
    out[j] = (row[j] * std::cos(angle) - row[half + j] * std::sin(angle)) * magnitude;
    out[half + j] = (row[half + j] * std::cos(angle) + row[j] * std::sin(angle)) * magnitude;
  }
  return out;
}

// Multiplies each block of 64 by Sylvester's Hadamard matrix, made orthonormal.
Row times_hadamard(const Row& row) {
  Row out(row.size());
  for (size_t i = 0; i < row.size(); ++i) {
    for (size_t j = 0; j < 64; ++j) out[i] += row[i / 64 * 64 + j] * (std::popcount(i & j) % 2 == 0 ? 1 : -1) / 8;
  }
  return out;
}

::testing::AssertionResult rounds_to(const Row& wanted, const Bf16* found) {
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (std::abs(to_float(found[i]) - wanted[i]) <= 2e-5 + std::abs(wanted[i]) * kBf16Rounding) continue;
    return ::testing::AssertionFailure() << "element " << i << " is " << to_float(found[i]) << ", not " << wanted[i];
  }
  return ::testing::AssertionSuccess();
}

TEST_P(EveryBackend, AddNormMatchesReference) {
  constexpr int kRows = 3;
  for (const int width : {8, 264, 5376, kMaxHiddenSize}) {
    for (const auto& [starts_stream, count] :
         {std::pair{false, 1}, {true, 1}, {false, 3}, {false, PartialSums::kMost}}) {
      const size_t size = size_t{kRows} * width;
      const PartialSums partial_sums{count, static_cast<int64_t>(size)};
      const std::vector<Bf16> branch = random_bf16(count * size, 300);
      const std::vector<float> residual = starts_stream ? std::vector<float>(size, NAN) : random_floats(size);
      const std::vector<float> gains = random_floats(2L * width, 1, 0.5F);
      const auto device_branch = put(branch);
      const auto device_residual = put(residual);
      const auto device_gains = put(gains);
      const auto device_normed = put(std::vector<Bf16>(size, kBf16Nan));
      const auto device_taps = put(std::vector<Bf16>(2 * size, kBf16Nan));
      backend().add_norm({device_normed.get(), device_residual.get(), device_branch.get(), kRows, width, starts_stream,
                          starts_stream ? nullptr : device_gains.get(), 0.75F, device_gains.get() + width, kNormEpsilon,
                          device_taps.get() + width, 2L * width, partial_sums});

      const std::vector<float> new_residual = device_residual.read();
      for (size_t first = 0; first < size; first += width) {
        Row stream = added_up(branch, partial_sums, first, width);
        if (!starts_stream) stream = rms_normed(stream, gains.data());
        for (int i = 0; i < width; ++i) {
          stream[i] = (stream[i] + (starts_stream ? 0 : residual[first + i])) * 0.75;
          ASSERT_NEAR(new_residual[first + i], stream[i], 2e-5);
        }
        EXPECT_TRUE(rounds_to(stream, &device_taps.read()[2 * first + width]));
        EXPECT_TRUE(rounds_to(rms_normed(stream, &gains[width]), &device_normed.read()[first]));
      }
    }
  }
}

// A real model's last layers cancel residual outliers that are thousands of times larger than the other values.
TEST_P(EveryBackend, AddNormKeepsItsAccuracyWhereTheBranchCancelsAnOutlier) {
  constexpr int kWidth = 5376;
  std::vector<Bf16> branch = random_bf16(kWidth);
  std::vector<float> residual = random_floats(kWidth);
  branch[77] = to_bf16(-2048);
  residual[77] = 2048;
  const std::vector<float> gains(kWidth, 1);
  const auto device_branch = put(branch);
  const auto device_residual = put(residual);
  const auto device_gains = put(gains);
  const auto device_normed = put(std::vector<Bf16>(kWidth, kBf16Nan));
  backend().add_norm({device_normed.get(), device_residual.get(), device_branch.get(), 1, kWidth, false, nullptr, 1,
                      device_gains.get(), kNormEpsilon});
  Row stream = added_up(branch, {}, 0, kWidth);
  for (int i = 0; i < kWidth; ++i) stream[i] += residual[i];
  const Row wanted = rms_normed(stream, nullptr);
  const std::vector<Bf16> found = device_normed.read();
  double along = 0;
  for (int i = 0; i < kWidth; ++i) along += to_float(found[i]) * wanted[i];
  EXPECT_NEAR(along / kWidth, 1, kBf16Rounding / 8);
}

std::vector<float> frequencies_of(int head_dim, int rotary_pairs) {
  std::vector<float> frequencies(head_dim / 2);
  for (int j = 0; j < rotary_pairs; ++j) frequencies[j] = static_cast<float>(std::pow(1e4, -2.0 * j / head_dim));
  return frequencies;
}

// Applies the Hadamard rotation where the cache does: to keys in int8 and int4, and to values in int4 or with compact
// keys.
Row as_cached(const Row& row, const PagedCache& cache, bool is_key) {
  const bool in_int8 = cache.codec == CacheCodec::kInt8 && (is_key || cache.compact_keys);
  return in_int8 || cache.codec == CacheCodec::kInt4 ? times_hadamard(row) : row;
}

// Checks a cached key or value. The tolerance is half a quantization step, plus bf16's rounding.
void expect_cached(const Row& row, const PagedCache& cache, bool is_key, const CachedToken& place, int head) {
  const Row wanted = as_cached(row, cache, is_key);
  std::vector<float> found(wanted.size());
  cpu::read_cached(is_key ? cache.k : cache.v, is_key ? cache.k_scales : cache.v_scales, cache.codec, HalfType::kBf16,
                   {place.page, place.token, head}, found);
  if (cache.codec == CacheCodec::kInt4) {
    // The quantization step varies by group, so check the whole head's relative error: 0.073 for Gaussian values.
    double errors = 0;
    double squares = 0;
    for (size_t i = 0; i < wanted.size(); ++i) {
      errors += (found[i] - wanted[i]) * (found[i] - wanted[i]);
      squares += wanted[i] * wanted[i];
    }
    ASSERT_LT(std::sqrt(errors / squares), 0.1);
    return;
  }
  const double peak = std::max(std::ranges::max(wanted), -std::ranges::min(wanted));
  const double absolute = cache.codec == CacheCodec::kInt8 ? peak / 253 : 2e-5;
  const double relative = kBf16Rounding + (cache.codec == CacheCodec::kFp8 ? 1.0 / 16 : 0);
  for (size_t i = 0; i < wanted.size(); ++i)
    ASSERT_NEAR(found[i], wanted[i], absolute + std::abs(wanted[i]) * relative);
}

enum class Numbering : uint8_t { kBySlot, kWithOffsets, kOnThreeAxes };

struct RopeCase {
  int head_dim;
  bool normalised;
  bool compact;
  float magnitude;
  CacheCodec codec = CacheCodec::kHalf;
  int partial_sums = 1;
  Numbering numbering = Numbering::kBySlot;
};

constexpr auto kRopeCases =
    std::to_array<RopeCase>({{64, false, false, 1.25F},
                             {128, true, false, 1},
                             {256, true, false, 1},
                             {512, true, true, 1},
                             {64, true, false, 1, CacheCodec::kFp8},
                             {256, true, false, 1, CacheCodec::kInt8},
                             {512, true, true, 1, CacheCodec::kInt8},
                             {64, false, false, 1, CacheCodec::kInt8},
                             {64, false, false, 1, CacheCodec::kInt4},
                             {128, true, false, 1, CacheCodec::kInt4, 2},
                             {256, true, false, 1, CacheCodec::kInt4},
                             {512, true, false, 1, CacheCodec::kInt4},
                             {512, true, true, 1, CacheCodec::kInt4, 5},
                             {64, true, false, 1, CacheCodec::kHalf, 2},
                             {128, true, false, 1, CacheCodec::kHalf, 8},
                             {256, true, false, 1, CacheCodec::kHalf, 3},
                             {512, true, true, 1, CacheCodec::kHalf, 5},
                             {256, true, false, 1, CacheCodec::kHalf, 1, Numbering::kOnThreeAxes},
                             {256, true, false, 1, CacheCodec::kInt4, 1, Numbering::kOnThreeAxes},
                             {256, true, false, 1, CacheCodec::kInt8, 3, Numbering::kWithOffsets}});

// Multimodal RoPE: pair j is rotated by the position on axis j % 3.
Row rotated_on_axes(Row row, const std::vector<float>& frequencies, const int32_t* positions) {
  for (int axis = 0; axis < kRopeAxes; ++axis) {
    std::vector<float> own(frequencies.size());
    for (size_t pair = axis; pair < own.size(); pair += kRopeAxes) own[pair] = frequencies[pair];
    row = rotated(row, own, positions[axis], 1);
  }
  return row;
}

TEST_P(EveryBackend, HadamardRowsMatchesTheMatrix) {
  constexpr int kRows = 3;
  constexpr int kWidth = 130 * 64;
  const std::vector<Bf16> rows = random_bf16(size_t{kRows} * kWidth);
  const auto device_rows = put(rows);
  backend().for_cells(kRows, kWidth / 64, HadamardRows{device_rows.get(), kWidth});
  EXPECT_TRUE(rounds_to(times_hadamard(added_up(rows, {}, 0, kRows * kWidth)), device_rows.read().data()));
}

TEST_P(EveryBackend, GateHeadsMultipliesByTheSigmoidOfThePartialSums) {
  constexpr int kRows = 3;
  constexpr int kWidth = 1032;
  constexpr int64_t kStride = 2 * int64_t{kWidth};
  const PartialSums sums{3, kRows * kStride};
  const std::vector<Bf16> rows = random_bf16(size_t{kRows} * kWidth);
  const std::vector<Bf16> gates = random_bf16(sums.count * sums.stride, 2);
  const auto device_rows = put(rows);
  const auto device_gates = put(gates);
  backend().for_cells(kRows, kWidth / GateHeads::kDims,
                      GateHeads{device_rows.get(), kWidth, device_gates.get(), kStride, sums});
  const std::vector<Bf16> found = device_rows.read();
  for (int64_t row = 0; row < kRows; ++row) {
    Row wanted = added_up(gates, sums, row * kStride, kWidth);
    for (int i = 0; i < kWidth; ++i) wanted[i] = to_float(rows[row * kWidth + i]) * (1 + std::tanh(wanted[i] / 2)) / 2;
    EXPECT_TRUE(rounds_to(wanted, &found[row * kWidth]));
  }
}

// With compact keys, a query takes over the key's norm weights in the dimensions that RoPE does not rotate.
void apply_key_gains(Row& query, const float* gains) {
  for (size_t i = 0; i < query.size(); ++i) query[i] *= i % 256 < 64 ? 1 : gains[i];
}

TEST_P(EveryBackend, RopeMatchesReferenceAcrossPageEdgesAndAtFullDepth) {
  constexpr int kHeads = 3;
  constexpr int kKvHeads = 2;
  const std::vector<int32_t> row_starts{0, 5, 6};
  const std::vector<int32_t> lengths{34, 262144};
  const std::vector<int> positions{29, 30, 31, 32, 33, 262143};
  const std::vector<int32_t> offsets{-17, -1000};
  const std::vector<int32_t> table_offsets{-29, 5 - 262143};  // these make each row's position its index in `axes`
  const std::vector<int32_t> axes{29, 29, 29, 30, 30, 31, 30, 31, 30, 30, 31, 31, 32, 32, 32, 9, 700, 80000};
  const auto device_offsets = put(offsets);
  const auto device_table_offsets = put(table_offsets);
  const auto device_axes = put(axes);
  const auto numberings =
      std::to_array<RopePositions>({{}, {device_offsets.get()}, {device_table_offsets.get(), device_axes.get()}});
  for (const auto [dim, normalised, compact, magnitude, codec, count, numbering] : kRopeCases) {
    SCOPED_TRACE(concat("head size ", dim));
    const int64_t stride = int64_t{kHeads + 2 * kKvHeads} * dim;
    const PartialSums partial_sums{count, std::ssize(positions) * stride};
    const std::vector<Bf16> projected = random_bf16(count * partial_sums.stride, 2);
    const std::vector<float> gains = random_floats(2L * dim, 1, 0.3F);
    const std::vector<float> frequencies = frequencies_of(dim, compact ? kCompactKeyPairs : dim / 2);
    const CacheLayout layout({{kKvHeads, dim, 16, compact, codec}}, 262144, 16);
    const std::vector<int32_t> tables{2, 0, 3, 1};
    ASSERT_EQ(layout.table_size(), 2);

    const auto device_projected = put(projected);
    const auto device_gains = put(gains);
    const auto device_frequencies = put(frequencies);
    const auto device_starts = put(row_starts);
    const auto device_lengths = put(lengths);
    const auto device_tables = put(tables);
    const auto device_cache = put(std::vector<Bf16>(2 * layout.block_bytes(), kBf16Nan));
    Bf16* q = device_projected.get();
    backend().rope({q,
                    q + int64_t{kHeads} * dim,
                    q + int64_t{kHeads + kKvHeads} * dim,
                    stride,
                    kHeads,
                    kKvHeads,
                    dim,
                    normalised ? device_gains.get() : nullptr,
                    normalised ? device_gains.get() + dim : nullptr,
                    normalised,
                    kNormEpsilon,
                    device_frequencies.get(),
                    magnitude,
                    layout.view(0, device_cache.buffer.get(), device_tables.get()),
                    {device_starts.get(), device_lengths.get(), 2, 6, 5},
                    nullptr,
                    partial_sums,
                    numberings.at(static_cast<size_t>(numbering))});

    const std::vector<Bf16> queries = device_projected.read();
    std::vector<Bf16> blocks = device_cache.read();
    const PagedCache cache = layout.view(0, reinterpret_cast<std::byte*>(blocks.data()), tables.data());
    const auto with_rope = [&](const Row& values, int row) {
      if (numbering == Numbering::kOnThreeAxes)
        return rotated_on_axes(values, frequencies, &axes[size_t{kRopeAxes} * row]);
      const int offset = numbering == Numbering::kWithOffsets ? offsets[row / 5] : 0;
      return rotated(values, frequencies, positions[row] + offset, magnitude);
    };
    for (int row = 0; row < std::ssize(positions); ++row) {
      const auto input = [&](int64_t slot, const float* norm) {
        const Row values = added_up(projected, partial_sums, row * stride + slot * dim, dim);
        return normalised ? rms_normed(values, norm) : values;
      };
      for (int64_t head = 0; head < kHeads; ++head) {
        Row query = with_rope(input(head, gains.data()), row);
        if (compact) apply_key_gains(query, &gains[dim]);
        EXPECT_TRUE(rounds_to(as_cached(query, cache, true), &queries[row * stride + head * dim]));
      }
      for (int head = 0; head < kKvHeads; ++head) {
        Row key = with_rope(input(kHeads + head, &gains[dim]), row);
        if (compact) {
          key.erase(key.begin() + 64, key.begin() + 256);
          key.resize(128);
        }
        const CachedToken place(cache.table, row / 5, positions[row]);
        expect_cached(key, cache, true, place, head);
        expect_cached(input(kHeads + kKvHeads + head, nullptr), cache, false, place, head);
      }
    }
  }
}

TEST_P(EveryBackend, GatherRowsCopiesTheListedRowsEvenInPlace) {
  constexpr int kWidth = 200;
  std::vector<int> rows{0, 1, 3, 4, 5};
  while (rows.size() < 80) rows.push_back(rows.back() + 1 + static_cast<int>(random_() % 5));
  const std::vector<float> x = random_floats(size_t{kWidth} * (rows.back() + 1));
  std::vector<float> wanted = x;
  for (size_t i = 0; i < rows.size() * kWidth; ++i) wanted[i] = x[size_t{kWidth} * rows[i / kWidth] + i % kWidth];
  const auto from = put(x);
  const auto to = put(x);
  gather_rows(backend(), to.get(), from.get(), rows, kWidth);
  gather_rows(backend(), from.get(), from.get(), rows, kWidth);
  EXPECT_TRUE(to.read() == wanted);
  EXPECT_TRUE(from.read() == wanted);
}

TEST_P(EveryBackend, SumPartsGivesEveryPartTheSum) {
  constexpr int64_t kSize = 1002;
  const std::vector<Bf16> parts = random_bf16(3 * kSize);
  const auto device = put(parts);
  backend().sum_parts({{device.get(), device.get() + kSize, device.get() + 2 * kSize}, 3, kSize});
  Row sums(kSize);
  for (size_t i = 0; i < parts.size(); ++i) sums[i % kSize] += to_float(parts[i]);
  for (int part = 0; part < 3; ++part) EXPECT_TRUE(rounds_to(sums, &device.read()[part * kSize]));
}

}  // namespace
}  // namespace ampflash::testing
