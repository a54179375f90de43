// An attention test case, and its float64 reference result. Nothing here shares code with the kernels' masks.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include "kernels/attention.h"

namespace ampflash::attention_test {

struct Sequence {
  int rows = 1;
  int length = 1;
  int id = 0;  // queries, keys and values are functions of (id, position)
  std::vector<KeySpan> images;
  std::vector<int> parents;  // each row's parent in a draft tree, or -1 for a root; empty without a tree
};

enum class Layout : uint8_t { kTokenMajor, kHeadMajor };
enum class Data : uint8_t { kRandom, kZeroQueriesAndUnitValues };

struct Problem {
  std::vector<Sequence> sequences;
  int kv_heads = 1;
  int group = 1;
  int head_dim = 64;
  HalfType type = HalfType::kBf16;
  CacheCodec codec = CacheCodec::kHalf;
  bool compact_keys = false;
  int window_left = -1;
  int window_right = 0;
  SpanRule span_rule = SpanRule::kInsideWindow;
  float soft_cap = 0;
  float score_spread = 2;  // the standard deviation of the scaled scores
  float value_size = 1;
  Data data = Data::kRandom;
  int page_tokens = 16;
  Layout layout = Layout::kTokenMajor;
  bool ring = false;
  bool row_invariant = false;
  int key_splits = 0;
  AttentionShortcuts shortcuts;
  bool int8_queries = false;  // queries that int8 holds exactly, so that int8 scores lose nothing; implied by int4
  int max_length = 0;

  [[nodiscard]] int heads() const { return kv_heads * group; }
  [[nodiscard]] float scale() const;
  [[nodiscard]] bool sees(const Sequence& sequence, int row, int key) const;
};

std::ostream& operator<<(std::ostream& stream, const Problem& problem);

// One head's key or value for one token, as the KV cache stores it: 16-bit floats, or 8-bit values with a scale.
struct Stored {
  std::vector<uint16_t> codes;
  float scale = 1;
  // The packed form in a 4-bit cache. `codes` and `scale` then hold the same values expanded to int8.
  std::vector<uint8_t> nibbles;
  std::vector<uint32_t> scale_words;
};

enum class Role : uint8_t { kQuery, kKey, kValue };

Stored make_vector(const Problem& problem, Role role, const Sequence& sequence, int position, int head);

double decode(uint16_t code, CacheCodec codec, HalfType type);

struct Answer {
  std::vector<double> out;  // [row][head][dim]
  std::vector<double> log_sum_exp;
};

Answer reference_answer(const Problem& problem);

}  // namespace ampflash::attention_test
