// Gated DeltaNet through prefill and rounds, against the paper's recurrence in double precision.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "every_backend.h"
#include "references.h"

namespace ampflash::testing {
namespace {

constexpr int kDim = kDeltaHeadDim;
constexpr int kLogTokens = 100;
constexpr int kMostRows = 512;
constexpr DeltaNetShape kShape{.key_heads = 2, .value_heads = 6};
constexpr int kInputWidth = kShape.channels() + kShape.value_width();

struct Token {
  std::vector<Bf16> inputs;
  std::vector<Bf16> gates;
};

struct Weights {
  std::vector<float> convolution;
  std::vector<float> rates{-0.002F, -0.05F, -0.5F, -0.01F, -60, -3};
  std::vector<float> biases;
  std::vector<float> norm;
};

struct Expected {
  std::vector<double> values = std::vector<double>(kShape.value_width());
  // For each head, the length that the output would have if q met S at a typical angle. Rounding errors scale with
  // this, so they are relatively larger where S q happens to cancel.
  std::vector<double> typical_lengths;
};

// A sequence's whole state after some tokens. It is copied to branch.
class Reference {
 public:
  Expected append(const Token& token, const Weights& weights) {
    recent_.erase(recent_.begin());
    recent_.push_back(token.inputs);
    std::vector<double> mixed(kShape.channels());
    for (int channel = 0; channel < kShape.channels(); ++channel) {
      for (int tap = 0; tap < 4; ++tap)
        mixed[channel] += weights.convolution[4 * channel + tap] * to_float(recent_[tap][channel]);
      mixed[channel] = silu(mixed[channel]);
    }
    for (int head = 0; head < 2 * kShape.key_heads; ++head) {
      double* x = &mixed[head * kDim];
      const double length = std::sqrt(std::inner_product(x, x + kDim, x, 1e-6) * (head < kShape.key_heads ? kDim : 1));
      for (int dim = 0; dim < kDim; ++dim) x[dim] /= length;
    }
    Expected out;
    for (int head = 0; head < kShape.value_heads; ++head) {
      const double* q = &mixed[head / 3 * kDim];
      const double* k = q + kShape.key_heads * kDim;
      const double decay =
          std::pow(1 + std::exp(to_float(token.gates[head]) + weights.biases[head]), weights.rates[head]);
      const double beta = 1 / (1 + std::exp(-to_float(token.gates[kShape.value_heads + head])));
      double* own = &out.values[head * kDim];
      for (int value = 0; value < kDim; ++value) {
        double* row = &state_[(head * kDim + value) * kDim];
        const double v = mixed[(2 * kShape.key_heads + head) * kDim + value];
        const double update = beta * (v - decay * std::inner_product(row, row + kDim, k, 0.0));
        for (int key = 0; key < kDim; ++key) row[key] = decay * row[key] + update * k[key];
        own[value] = std::inner_product(row, row + kDim, q, 0.0);
      }
      const double rms = std::sqrt(std::inner_product(own, own + kDim, own, 0.0) / kDim + 1e-6);
      double typical = 0;
      for (int value = 0; value < kDim; ++value) {
        const double* row = &state_[(head * kDim + value) * kDim];
        const double gain =
            weights.norm[value] / rms * silu(to_float(token.inputs[kShape.channels() + head * kDim + value]));
        own[value] *= gain;
        typical += gain * gain * std::inner_product(row, row + kDim, row, 0.0) / (kDim * kDim);
      }
      out.typical_lengths.push_back(std::sqrt(typical));
    }
    return out;
  }

 private:
  std::vector<std::vector<Bf16>> recent_{4, std::vector<Bf16>(kShape.channels())};
  std::vector<double> state_ = std::vector<double>(size_t{kDim} * kShape.value_width());
};

// One sequence's share of a call. `paths` is empty for a chain.
struct Part {
  int page;
  int cached;
  StateAdvance advance;
  std::vector<Token> tokens;
  std::vector<uint32_t> paths;
};

class DeltaNet : public EveryBackend {
 protected:
  static constexpr int kPages = 24;

  void SetUp() override {
    EveryBackend::SetUp();
    if (IsSkipped() || HasFatalFailure()) return;
    weights_.convolution = random_floats(size_t{4} * kShape.channels(), 0, 0.5F);
    weights_.biases = random_floats(kShape.value_heads);
    weights_.norm = random_floats(kDim, 1, 0.3F);
    // All bits set is a NaN, which shows up if a kernel reads what was never written.
    states_ = put(std::vector(kPages * kShape.state_bytes(kLogTokens), std::byte{0xff})).buffer;
    workspace_ = put(std::vector(delta_net_workspace_bytes(kShape, kMostRows, kPages), std::byte{0xff})).buffer;
  }

  // Tokens share a component, as real ones do. Similar keys make a chunk's triangular system matter.
  std::vector<Token> random_tokens(int count) {
    if (common_.empty()) common_ = random_floats(kInputWidth);
    std::vector<Token> tokens(count);
    for (Token& token : tokens) {
      token = {random_bf16(kInputWidth), random_bf16(kShape.gate_width(), 2)};
      for (int i = 0; i < kInputWidth; ++i) token.inputs[i] = to_bf16(to_float(token.inputs[i]) + common_[i]);
    }
    return tokens;
  }

  std::vector<uint32_t> random_tree(int rows) {
    std::vector<uint32_t> paths{1};
    for (int row = 1; row < rows; ++row) paths.push_back(paths[row - 1 - random_() % std::min(row, 5)] | 1U << row);
    return paths;
  }

  // Returns each part's rows of output. A round on the GPU gets its inputs as two equal split-K partial sums.
  std::vector<std::vector<Bf16>> run(const std::vector<Part>& parts, bool is_round) {
    const int sums = is_round && GetParam() != Target::kCpu ? 2 : 1;
    std::vector<int32_t> starts{0};
    std::vector<int32_t> lengths;
    std::vector<int32_t> pages;
    std::vector<StateAdvance> advances;
    std::vector<uint32_t> paths;
    int max_rows = 0;
    for (const Part& part : parts) {
      const auto rows = static_cast<int>(part.tokens.size());
      max_rows = std::max(max_rows, rows);
      starts.push_back(starts.back() + rows);
      lengths.push_back(part.cached + rows);
      pages.push_back(part.page);
      advances.push_back(part.advance);
      paths.insert(paths.end(), part.paths.begin(), part.paths.end());
    }
    const auto gather = [&](std::vector<Bf16> Token::* field) {
      std::vector<Bf16> all;
      for (int sum = 0; sum < sums; ++sum) {
        for (const Part& part : parts) {
          for (const Token& token : part.tokens) {
            for (const Bf16 value : token.*field) all.push_back(to_bf16(to_float(value) / static_cast<float>(sums)));
          }
        }
      }
      return put(all);
    };
    std::vector<Buffer> kept;
    const auto keep = [&](const auto& values) {
      auto array = put(values);
      const auto* data = array.get();
      kept.push_back(std::move(array.buffer));
      return data;
    };
    const int64_t rows = starts.back();
    const auto inputs = gather(&Token::inputs);
    const auto gates = gather(&Token::gates);
    const auto out = put(std::vector(rows * kShape.value_width(), kBf16Nan));
    backend().delta_net(
        {.out = out.get(),
         .inputs = inputs.get(),
         .gates = gates.get(),
         .input_sums = {sums, rows * kInputWidth},
         .gate_sums = {sums, rows * kShape.gate_width()},
         .shape = kShape,
         .weights = {keep(weights_.convolution), keep(weights_.rates), keep(weights_.biases), keep(weights_.norm),
                     1e-6F},
         .cache = {states_.get(), kShape.state_bytes(kLogTokens), {keep(pages), 1, kLogTokens, 0}},
         .sequences = {keep(starts), keep(lengths), static_cast<int>(parts.size()), starts.back(), max_rows},
         .advances = keep(advances),
         .row_invariant = is_round,
         .ancestors = paths.empty() ? nullptr : keep(paths),
         .workspace = workspace_.get()});
    const std::vector<Bf16> all = out.read();
    std::vector<std::vector<Bf16>> results;
    results.reserve(parts.size());
    for (size_t index = 0; index < parts.size(); ++index)
      results.emplace_back(all.begin() + starts[index] * kShape.value_width(),
                           all.begin() + starts[index + 1] * kShape.value_width());
    return results;
  }

  // Compares one row, head by head. `tolerance` is relative to the head's length.
  static void expect_near(const std::vector<Bf16>& rows, int row, const Expected& expected, double tolerance) {
    for (int head = 0; head < kShape.value_heads; ++head) {
      double errors = 0;
      double squares = 0;
      for (int column = head * kDim; column < (head + 1) * kDim; ++column) {
        errors += std::pow(to_float(rows[row * kShape.value_width() + column]) - expected.values[column], 2);
        squares += std::pow(expected.values[column], 2);
      }
      ASSERT_LE(std::sqrt(errors), tolerance * (std::sqrt(squares) + expected.typical_lengths[head] / 32))
          << "row " << row << ", head " << head;
    }
  }

  Weights weights_;

 private:
  std::vector<float> common_;
  Buffer states_;
  Buffer workspace_;
};

// The chunked form rounds q, k, S, the errors, the updates and both triangular matrices to bf16.
constexpr double kChunkedTolerance = 8 * kBf16Rounding;

TEST_P(DeltaNet, PrefillInAnyChunksMatchesTheRecurrence) {
  constexpr int kSequences = 6;
  // Each step's rows for each sequence, and how many of its last tokens it leaves out of the stored state.
  constexpr int kRows[][kSequences] = {{1, 2, 32, 33, 97, 5}, {1, 40, 3, 31, 1, 64}, {3, 1, 2, 1, 35, 2}};
  constexpr int kTails[][kSequences] = {{0, 2, 0, 16, 90, 1}, {1, 0, 2, 45, 91, 33}, {0, 1, 0, 0, 7, 0}};
  std::vector<Reference> references(kSequences);
  std::vector<Part> parts(kSequences);
  for (int step = 0; step < 3; ++step) {
    for (int index = 0; index < kSequences; ++index) {
      const int cached = parts[index].cached + static_cast<int>(parts[index].tokens.size());
      const StateAdvance advance{parts[index].advance.to, cached + kRows[step][index] - kTails[step][index]};
      parts[index] = {kSequences - index, cached, advance, random_tokens(kRows[step][index])};
    }
    const auto outputs = run(parts, false);
    for (int index = 0; index < kSequences; ++index) {
      SCOPED_TRACE(concat("step ", step, ", sequence ", index));
      for (int row = 0; row < kRows[step][index]; ++row)
        expect_near(outputs[index], row, references[index].append(parts[index].tokens[row], weights_),
                    kChunkedTolerance);
    }
  }
}

TEST_P(DeltaNet, ARoundContinuesFromAnyLoggedPositionOfAPrompt) {
  const std::vector<Token> prompt = random_tokens(130);
  run({{0, 0, {0, 70}, prompt}}, false);
  Reference reference;
  for (int index = 0; index < 121; ++index) reference.append(prompt[index], weights_);
  const std::vector<Token> next = random_tokens(3);
  const auto outputs = run({{0, 121, {70, 110}, next}}, true);
  for (int row = 0; row < 3; ++row)
    expect_near(outputs[0], row, reference.append(next[row], weights_), kChunkedTolerance);
}

TEST_P(DeltaNet, EachRowOfATreeSeesOnlyItsAncestors) {
  const std::vector<Token> start = random_tokens(9);
  Reference committed;
  for (const Token& token : start) committed.append(token, weights_);
  std::vector<Part> starts;
  std::vector<Part> trees;
  for (const int rows : {1, 7, 16, 32}) {
    const auto page = static_cast<int>(trees.size());
    starts.push_back({page, 0, {0, 0}, start});
    trees.push_back({page, 9, {0, 4}, random_tokens(rows), random_tree(rows)});
  }
  run(starts, true);
  const auto outputs = run(trees, true);
  for (size_t index = 0; index < trees.size(); ++index) {
    const Part& tree = trees[index];
    std::vector<Reference> after;
    for (int row = 0; row < std::ssize(tree.tokens); ++row) {
      after.push_back(row == 0 ? committed : after[31 - std::countl_zero(tree.paths[row] ^ 1U << row)]);
      expect_near(outputs[index], row, after.back().append(tree.tokens[row], weights_), kBf16Rounding);
    }
  }
}

TEST_P(DeltaNet, ATokensBitsDependOnNeitherRoundsNorTheStatesLagNorTheBatch) {
  constexpr int kTokens = 70;
  const std::vector<Token> tokens = random_tokens(kTokens);
  std::vector<Bf16> alone;
  for (int index = 0; index < kTokens; ++index) {
    const auto outputs = run({{0, index, {std::max(0, index - 1), index}, {tokens[index]}}}, true);
    alone.insert(alone.end(), outputs[0].begin(), outputs[0].end());
  }
  // With 12 sequences, the GPU gives each head one block and not two.
  const int sequences = GetParam() == Target::kCpu ? 2 : 12;
  int stored = 0;
  for (int cached = 0; cached < kTokens;) {
    // The right tokens come first, followed by rejected drafts that branch off anywhere.
    const int right = std::min<int>(kTokens - cached, 1 + static_cast<int>(random_() % 12));
    const StateAdvance advance{stored, cached - stored > 40 ? cached - 3 : stored};
    std::vector<Part> parts;
    for (int page = 1; page <= sequences; ++page) {
      Part& part = parts.emplace_back(Part{page, cached, advance, random_tokens(right + page % 4)});
      std::copy_n(&tokens[cached], right, part.tokens.begin());
      for (int row = 0; row < std::ssize(part.tokens); ++row)
        part.paths.push_back(row < right ? low_bits(row + 1) : part.paths[random_() % row] | 1U << row);
    }
    for (const std::vector<Bf16>& out : run(parts, true)) {
      ASSERT_EQ(
          std::memcmp(out.data(), &alone[cached * kShape.value_width()], sizeof(Bf16) * right * kShape.value_width()),
          0)
          << "from token " << cached;
    }
    cached += right;
    stored = advance.to;
  }
}

INSTANTIATE_TEST_SUITE_P(On, DeltaNet, ::testing::ValuesIn(kTargets), target_name);

}  // namespace
}  // namespace ampflash::testing
