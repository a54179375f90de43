#include "staging.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "core/numbers.h"

namespace ampflash::attention_test {
namespace {

constexpr uint8_t kNanByte = 0xff;  // bytes of 0xff are NaN in every floating-point type
constexpr uint16_t kNanHalf = 0xffff;
constexpr int kGap = 16;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

int first_seen_key(const Problem& problem, const Sequence& sequence) {
  for (int key = 0; key < sequence.length; ++key) {
    for (int row = 0; row < sequence.rows; ++row) {
      if (problem.sees(sequence, row, key)) return key;
    }
  }
  return sequence.length;
}

struct Pages {
  std::vector<int32_t> table;
  int stride = 1;
  int index_mask = -1;
  int count = 1;  // page 0 holds no tokens; every unused page-table entry points to it

  int32_t& entry(size_t sequence, int page) { return table[sequence * stride + (page & index_mask)]; }
};

Pages assign_pages(const Problem& problem) {
  Pages pages;
  std::vector<std::pair<size_t, int>> live;
  for (size_t s = 0; s < problem.sequences.size(); ++s) {
    const Sequence& sequence = problem.sequences[s];
    const int first = first_seen_key(problem, sequence) / problem.page_tokens;
    const int end = ceil_div(sequence.length, problem.page_tokens);
    for (int page = first; page < end; ++page) live.emplace_back(s, page);
    pages.stride = std::max(pages.stride, problem.ring ? end - first : end);
  }
  if (problem.ring) {
    pages.stride = static_cast<int>(std::bit_ceil<unsigned>(pages.stride));
    pages.index_mask = pages.stride - 1;
  }
  pages.table.resize(problem.sequences.size() * pages.stride);
  std::ranges::shuffle(live, std::mt19937(live.size()));
  for (const auto& [sequence, page] : live) pages.entry(sequence, page) = pages.count++;
  return pages;
}

void stage_cache(Device& device, const Problem& problem, Role role, Pages& pages, PagedTensor& tensor,
                 PagedScales& scales) {
  const int dims = role == Role::kKey && problem.compact_keys ? 128 : problem.head_dim;
  const bool is_int4 = problem.codec == CacheCodec::kInt4;
  const int64_t width = round_up(is_int4 ? dims / 2 : dims, kGap) + kGap;
  const int64_t words = is_int4 ? dims / 64 + 1 : 1;
  const bool token_major = problem.layout == Layout::kTokenMajor;
  scales = {nullptr, int64_t{problem.page_tokens} * problem.kv_heads + 1, token_major ? problem.kv_heads : 1,
            token_major ? 1 : problem.page_tokens};
  tensor = {nullptr, scales.page_stride * width, scales.token_stride * width, scales.head_stride * width};
  const size_t bytes = problem.codec == CacheCodec::kHalf ? 2 : 1;
  std::vector<uint8_t> memory(pages.count * tensor.page_stride * bytes, kNanByte);
  std::vector<float> factors(pages.count * scales.page_stride * words, std::numeric_limits<float>::quiet_NaN());
  for (size_t s = 0; s < problem.sequences.size(); ++s) {
    const Sequence& sequence = problem.sequences[s];
    for (int position = first_seen_key(problem, sequence); position < sequence.length; ++position) {
      for (int head = 0; head < problem.kv_heads; ++head) {
        const Stored stored = make_vector(problem, role, sequence, position, head);
        const int64_t index = pages.entry(s, position / problem.page_tokens) * scales.page_stride +
                              position % problem.page_tokens * scales.token_stride + head * scales.head_stride;
        if (is_int4) {
          std::ranges::copy(stored.nibbles, &memory[index * width]);
          std::memcpy(&factors[index * words], stored.scale_words.data(), stored.scale_words.size() * sizeof(float));
          continue;
        }
        factors[index] = stored.scale;
        for (size_t dim = 0; dim < stored.codes.size(); ++dim) {
          std::memcpy(&memory[(index * width + dim) * bytes], &stored.codes[dim], bytes);
        }
      }
    }
  }
  tensor.data = device.upload(memory);
  if (problem.codec == CacheCodec::kHalf) return;
  scales = {device.upload(factors), scales.page_stride * words, scales.token_stride * words,
            scales.head_stride * words};
}

void stage_queries(Device& device, const Problem& problem, AttentionArgs& args) {
  args.q_head_stride = problem.head_dim + kGap;
  args.q_row_stride = problem.heads() * args.q_head_stride + kGap;
  std::vector<uint16_t> queries(args.sequences.total_rows * args.q_row_stride, kNanHalf);
  int64_t row = 0;
  for (const Sequence& sequence : problem.sequences) {
    for (int position = sequence.length - sequence.rows; position < sequence.length; ++position, ++row) {
      for (int head = 0; head < problem.heads(); ++head) {
        std::ranges::copy(make_vector(problem, Role::kQuery, sequence, position, head).codes,
                          &queries[row * args.q_row_stride + head * args.q_head_stride]);
      }
    }
  }
  args.q = device.upload(queries);
}

void stage_masks(Device& device, const Problem& problem, AttentionArgs& args) {
  std::vector<KeySpan> spans;
  std::vector<uint32_t> ancestors;
  for (const Sequence& sequence : problem.sequences) {
    for (int row = 0; row < sequence.rows; ++row) {
      const int position = sequence.length - sequence.rows + row;
      KeySpan& span = spans.emplace_back();
      for (const KeySpan image : sequence.images) {
        if (image.first <= position && position <= image.last) span = image;
      }
      uint32_t& word = ancestors.emplace_back();
      for (int node = row; node >= 0 && node < 32;
           node = sequence.parents.empty() ? node - 1 : sequence.parents[node]) {
        word |= 1U << node;
      }
    }
  }
  if (problem.span_rule == SpanRule::kOnly ||
      std::ranges::any_of(problem.sequences, [](const Sequence& s) { return !s.images.empty(); })) {
    args.spans = device.upload(spans);
  }
  if (std::ranges::any_of(problem.sequences, [](const Sequence& s) { return !s.parents.empty(); })) {
    args.ancestors = device.upload(ancestors);
  }
}

Sequences stage_sequences(Device& device, const Problem& problem) {
  std::vector<int32_t> row_starts{0};
  std::vector<int32_t> lengths;
  int max_rows = 0;
  for (const Sequence& sequence : problem.sequences) {
    row_starts.push_back(row_starts.back() + sequence.rows);
    lengths.push_back(sequence.length);
    max_rows = std::max(max_rows, sequence.rows);
  }
  return {
      device.upload(row_starts), device.upload(lengths), static_cast<int>(lengths.size()), row_starts.back(), max_rows,
      problem.max_length};
}

}  // namespace

AttentionArgs stage(Device& device, const Problem& problem) {
  AttentionArgs args{.sequences = stage_sequences(device, problem),
                     .heads = problem.heads(),
                     .kv_heads = problem.kv_heads,
                     .head_dim = problem.head_dim,
                     .scale = problem.scale(),
                     .window_left = problem.window_left,
                     .window_right = problem.window_right,
                     .row_invariant = problem.row_invariant,
                     .type = problem.type,
                     .soft_cap = problem.soft_cap,
                     .span_rule = problem.span_rule,
                     .shortcuts = problem.shortcuts,
                     .key_splits = problem.key_splits};
  Pages pages = assign_pages(problem);
  PagedCache& cache = args.cache;
  cache.table = {device.upload(pages.table), pages.stride, problem.page_tokens, pages.index_mask};
  cache.compact_keys = problem.compact_keys;
  cache.codec = problem.codec;
  stage_cache(device, problem, Role::kKey, pages, cache.k, cache.k_scales);
  stage_cache(device, problem, Role::kValue, pages, cache.v, cache.v_scales);
  stage_queries(device, problem, args);
  stage_masks(device, problem, args);

  const size_t rows = args.sequences.total_rows;
  args.out_head_stride = problem.head_dim + kGap / 2;
  args.out_row_stride = problem.heads() * args.out_head_stride;
  args.out = device.upload(std::vector<uint16_t>(rows * args.out_row_stride, kNanHalf));
  args.log_sum_exp = device.upload(std::vector<float>(rows * args.heads, std::numeric_limits<float>::quiet_NaN()));
  return args;
}

Answer read_answer(const Device& device, const AttentionArgs& args) {
  const size_t rows = args.sequences.total_rows;
  const auto out = device.download<uint16_t>(args.out, rows * args.out_row_stride);
  const auto log_sum_exp = device.download<float>(args.log_sum_exp, rows * args.heads);
  Answer answer{.log_sum_exp = {log_sum_exp.begin(), log_sum_exp.end()}};
  int overwritten_gaps = 0;
  for (int64_t i = 0; i < std::ssize(out); ++i) {
    if (i % args.out_head_stride < args.head_dim) {
      answer.out.push_back(decode(out[i], CacheCodec::kHalf, args.type));
    } else if (out[i] != kNanHalf) {
      ++overwritten_gaps;
    }
  }
  EXPECT_EQ(overwritten_gaps, 0);
  return answer;
}

Answer solve(Place place, const Problem& problem) {
  Device device(place);
  const AttentionArgs args = stage(device, problem);
  device.attention(args);
  return read_answer(device, args);
}

double worst_row_error(const Answer& got, const Answer& wanted) {
  double worst = 0;
  for (size_t row = 0; row < wanted.log_sum_exp.size(); ++row) {
    const size_t dims = wanted.out.size() / wanted.log_sum_exp.size();
    double error = 0;
    double size = 0;
    for (size_t i = row * dims; i < (row + 1) * dims; ++i) {
      error += (got.out[i] - wanted.out[i]) * (got.out[i] - wanted.out[i]);
      size += wanted.out[i] * wanted.out[i];
    }
    if (std::isnan(error)) return kInfinity;
    if (error > 0) worst = std::max(worst, std::sqrt(error / size));
  }
  return worst;
}

double tolerance(HalfType type) { return type == HalfType::kBf16 ? 0x1p-7 : 0x1p-10; }

testing::AssertionResult matches(const Answer& got, const Problem& problem) {
  const Answer wanted = reference_answer(problem);
  const double error = worst_row_error(got, wanted);
  if (error > tolerance(problem.type)) {
    return testing::AssertionFailure() << "the worst row is off by " << error << " in " << problem;
  }
  for (size_t row = 0; row < wanted.log_sum_exp.size(); ++row) {
    const double value = got.log_sum_exp[row];
    const double expected = wanted.log_sum_exp[row];
    // The tolerance allows for scores being fp32 sums of hundreds of terms.
    if (value != expected && !(std::abs(value - expected) <= 1e-4 * std::max(1.0F, problem.score_spread))) {
      return testing::AssertionFailure() << "a log-sum-exp is " << value << ", not " << expected << ", in " << problem;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace ampflash::attention_test
