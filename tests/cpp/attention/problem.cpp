#include "problem.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "core/numbers.h"

namespace ampflash::attention_test {
namespace {

// A SplitMix64 generator. It is cheap to seed, so every test vector gets its own.
class Random {
 public:
  Random(std::initializer_list<int> seeds) {
    for (const int seed : seeds) state_ = next() + static_cast<uint32_t>(seed);
  }

  uint64_t next() {
    uint64_t x = state_ += 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  // Bell-shaped, with variance 1.
  float normal() {
    const uint64_t x = next();
    const auto sum = static_cast<float>((x & 0xffff) + (x >> 16 & 0xffff) + (x >> 32 & 0xffff) + (x >> 48));
    return (sum / 65535 - 2) * std::sqrt(3.0F);
  }

 private:
  uint64_t state_ = 0;
};

uint16_t to_half(float value, HalfType type) {
  return type == HalfType::kBf16 ? to_bf16(value).bits : to_fp16(value).bits;
}

// Draws a query that int8 quantization preserves exactly, because each part's scale (peak / 127) is a power of two. In
// a head of 512, part s is dimensions 64s to 64s + 63 of both halves. Part `finer` gets a smaller scale.
void draw_int8_query(Random& random, HalfType type, size_t finer, std::vector<uint16_t>& query) {
  for (size_t dim = 0; dim < query.size(); ++dim) {
    const float code = dim % 64 == 0 ? 127 : std::clamp(std::round(32 * random.normal()), -127.0F, 127.0F);
    query[dim] = to_half(code / (dim / 64 % 4 == finer ? 64.0F : 32.0F), type);
  }
}

// Draws a random key or value in the 4-bit cache format of cache_codes.h.
void draw_int4(Random& random, float size, Stored& stored) {
  const uint16_t scale = to_bf16(size * std::exp2(random.normal() / 4) / 42).bits;
  stored.scale = to_float(Bf16{scale});
  stored.nibbles.resize(stored.codes.size() / 2);
  stored.scale_words.assign(stored.codes.size() / 64, static_cast<uint32_t>(scale - 107 * 128) << 20);
  int multiplier = 0;
  for (size_t dim = 0; dim < stored.codes.size(); ++dim) {
    if (dim % 16 == 0) multiplier = static_cast<int>(random.next() % 31) - 15;
    const auto nibble = static_cast<int>(random.next() % 16);
    stored.codes[dim] = (nibble - 8) * multiplier & 0xff;
    stored.nibbles[dim / 8 * 4 + dim % 4] |= nibble << (dim % 8 < 4 ? 0 : 4);
    stored.scale_words[dim / 64] |= (multiplier & 31) << (dim / 16 % 4 * 5);
  }
}

std::vector<double> decoded(const Problem& problem, Role role, const Sequence& sequence, int position, int head) {
  const Stored stored = make_vector(problem, role, sequence, position, head);
  std::vector<double> values;
  values.reserve(stored.codes.size());
  for (const uint16_t code : stored.codes) {
    values.push_back(decode(code, role == Role::kQuery ? CacheCodec::kHalf : problem.codec, problem.type) *
                     stored.scale);
  }
  return values;
}

struct Head {
  std::vector<std::vector<double>> keys;
  std::vector<std::vector<double>> values;
};

Head decode_head(const Problem& problem, const Sequence& sequence, int kv_head) {
  Head head;
  for (int position = 0; position < sequence.length; ++position) {
    head.values.push_back(decoded(problem, Role::kValue, sequence, position, kv_head));
    head.keys.push_back(decoded(problem, Role::kKey, sequence, position, kv_head));
    if (problem.compact_keys) {
      const std::vector<double> rotated = std::exchange(head.keys.back(), head.values.back());
      for (size_t i = 0; i < rotated.size(); ++i) head.keys.back().at(i < 64 ? i : 256 + i - 64) = rotated[i];
    }
  }
  return head;
}

void append_answer(const Problem& problem, const std::vector<double>& query, const Head& head,
                   const std::vector<int>& seen, Answer& answer) {
  std::vector<double> scores;
  double max = -std::numeric_limits<double>::infinity();
  for (const int key : seen) {
    const double score =
        std::transform_reduce(query.begin(), query.end(), head.keys[key].begin(), 0.0) * problem.scale();
    scores.push_back(problem.soft_cap > 0 ? problem.soft_cap * std::tanh(score / problem.soft_cap) : score);
    max = std::max(max, scores.back());
  }
  double sum = 0;
  for (const double score : scores) sum += std::exp(score - max);
  std::vector<double> out(problem.head_dim);
  for (size_t i = 0; i < seen.size(); ++i) {
    const double weight = std::exp(scores[i] - max) / sum;
    for (size_t dim = 0; dim < out.size(); ++dim) out[dim] += weight * head.values[seen[i]][dim];
  }
  answer.out.insert(answer.out.end(), out.begin(), out.end());
  answer.log_sum_exp.push_back(max + std::log(sum));
}

}  // namespace

float Problem::scale() const { return score_spread / std::sqrt(static_cast<float>(head_dim)); }

bool Problem::sees(const Sequence& sequence, int row, int key) const {
  const int prefix = sequence.length - sequence.rows;
  int position = prefix + row;
  int key_position = key;
  bool in_order = window_right < 0 || key - position <= window_right;
  if (!sequence.parents.empty()) {
    const auto depth = [&](int node) {
      int steps = 0;
      while ((node = sequence.parents[node]) >= 0) ++steps;
      return steps;
    };
    position = prefix + depth(row);
    if (key >= prefix) key_position = prefix + depth(key - prefix);
    in_order = key < prefix;
    for (int node = row; node >= 0; node = sequence.parents[node]) in_order |= key == prefix + node;
  }
  const bool in_window = window_left < 0 || position - key_position <= window_left;
  const bool same_image = std::ranges::any_of(sequence.images, [&](KeySpan image) {
    return image.first <= std::min(position, key) && std::max(position, key) <= image.last;
  });
  if (span_rule == SpanRule::kOnly) return same_image;
  return span_rule == SpanRule::kInsideWindow ? (in_order || same_image) && in_window
                                              : (in_order && in_window) || same_image;
}

std::ostream& operator<<(std::ostream& stream, const Problem& problem) {
  for (const Sequence& sequence : problem.sequences) {
    stream << sequence.rows << " rows x " << sequence.length << " keys" << (sequence.parents.empty() ? "" : " (tree)")
           << (sequence.images.empty() ? "" : " (images)") << ", ";
  }
  return stream << problem.heads() << "/" << problem.kv_heads << " heads of " << problem.head_dim << ", type "
                << static_cast<int>(problem.type) << ", codec " << static_cast<int>(problem.codec) << ", compact "
                << problem.compact_keys << ", window (" << problem.window_left << ", " << problem.window_right
                << "), cap " << problem.soft_cap << ", pages of " << problem.page_tokens << ", invariant "
                << problem.row_invariant << ", splits " << problem.key_splits << ", shortcuts "
                << problem.shortcuts.fp16_value_sums << problem.shortcuts.int8_scores;
}

Stored make_vector(const Problem& problem, Role role, const Sequence& sequence, int position, int head) {
  Random random{static_cast<int>(role), sequence.id, position, head};
  Stored stored{std::vector<uint16_t>(role == Role::kKey && problem.compact_keys ? 128 : problem.head_dim)};
  const float size = role == Role::kValue ? problem.value_size : 1;
  if (problem.data == Data::kZeroQueriesAndUnitValues && role != Role::kKey) {
    std::ranges::fill(stored.codes, to_half(role == Role::kValue ? 1 : 0, problem.type));
  } else if (role == Role::kQuery && (problem.int8_queries || problem.codec == CacheCodec::kInt4)) {
    // With a 4-bit cache, the dimensions that a compact key shares with its value have one scale.
    const size_t finer = problem.head_dim < 512 ? 4 : problem.codec == CacheCodec::kInt4 ? 0 : 2;
    draw_int8_query(random, problem.type, finer, stored.codes);
  } else if (problem.codec == CacheCodec::kInt4) {
    draw_int4(random, size, stored);
  } else if (role == Role::kQuery || problem.codec == CacheCodec::kHalf) {
    for (uint16_t& code : stored.codes) code = to_half(size * random.normal(), problem.type);
  } else {
    // Picks random bytes, avoiding fp8's NaN. The scale brings the values' standard deviation near 1.
    const bool is_fp8 = problem.codec == CacheCodec::kFp8;
    for (uint16_t& code : stored.codes) {
      code = random.next() & 0xff;
      if (is_fp8 && (code & 0x7f) == 0x7f) code = 0;
    }
    stored.scale = size * std::exp2(random.normal() / 4) / (is_fp8 ? 100.0F : 74.0F);
  }
  return stored;
}

double decode(uint16_t code, CacheCodec codec, HalfType type) {
  if (codec == CacheCodec::kHalf) return type == HalfType::kBf16 ? to_float(Bf16{code}) : to_float(Fp16{code});
  if (codec != CacheCodec::kFp8) return code < 128 ? code : code - 256;
  const int exponent = code >> 3 & 15;
  const double fraction = (code & 7) / 8.0;
  return (code < 128 ? 1 : -1) * (exponent == 0 ? fraction / 64 : (1 + fraction) * (1 << exponent) / 128);
}

Answer reference_answer(const Problem& problem) {
  Answer answer;
  for (const Sequence& sequence : problem.sequences) {
    std::vector<Head> heads;
    heads.reserve(problem.kv_heads);
    for (int head = 0; head < problem.kv_heads; ++head) heads.push_back(decode_head(problem, sequence, head));
    for (int row = 0; row < sequence.rows; ++row) {
      std::vector<int> seen;
      for (int key = 0; key < sequence.length; ++key) {
        if (problem.sees(sequence, row, key)) seen.push_back(key);
      }
      for (int head = 0; head < problem.heads(); ++head) {
        const auto query = decoded(problem, Role::kQuery, sequence, sequence.length - sequence.rows + row, head);
        append_answer(problem, query, heads[head / problem.group], seen, answer);
      }
    }
  }
  return answer;
}

}  // namespace ampflash::attention_test
