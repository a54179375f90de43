#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/cpu/operations.h"

namespace ampflash::cpu {
namespace {

// Returns the `place`-th highest of `values`, counting from 0, or -inf if there are too few.
float highest_at(std::vector<float> values, int place) {
  if (place >= std::ssize(values)) return -INFINITY;
  std::ranges::nth_element(values, values.begin() + place, std::greater{});
  return values[place];
}

// Refines one row of an int4 LM head's logits, as kernels/refinement.h describes.
class Row {
 public:
  Row(const RefineArgs& args, int row)
      : args_(args),
        row_(row),
        logits_(args.logits + int64_t{row} * args.coarse.outputs, args.tokens),
        x_(args.x + int64_t{row} * args.remainders.inputs, args.remainders.inputs),
        moments_(args.remainders.groups()),
        offsets_(moments_.size()) {
    for (int input = 0; input < args.remainders.inputs; ++input) {
      const float x = to_float(x_[input]);
      const auto dither = static_cast<float>(Remainders::dither(input));
      const int group = input / Remainders::kGroupSize;
      moments_[group].dither += (dither - RoughError::kMeanLowBits) * x;
      moments_[group].squares += x * x;
      offsets_[group] += (dither - kSymmetricInt4Zero) * x;
    }
  }

  void refine_seeds() const {
    for (const TokenId token : seeds()) logits_[token] += correction(token);
  }

  void refine_contenders(ThreadPool& threads) const {
    constexpr int kBatch = 1024;
    const float lowest = args_.top_k(row_) == 0 ? -INFINITY : floor();
    threads.for_each(ceil_div(args_.tokens, kBatch), [&](int64_t batch) {
      for (auto token = static_cast<TokenId>(batch * kBatch);
           token < std::min<int64_t>(args_.tokens, (batch + 1) * kBatch); ++token) {
        if (error_of(token).may_reach(logits_[token], lowest)) logits_[token] += correction(token);
      }
    });
  }

 private:
  [[nodiscard]] std::vector<TokenId> seeds() const {
    std::vector<float> peaks(kTokenClasses, -INFINITY);
    for (TokenId token = 0; token < args_.tokens; ++token) {
      peaks[token % kTokenClasses] = std::max(peaks[token % kTokenClasses], logits_[token]);
    }
    const float threshold = highest_at(std::move(peaks), args_.seeds(row_));
    std::vector<TokenId> found;
    for (TokenId token = 0; token < args_.tokens; ++token) {
      if (logits_[token] > threshold) found.push_back(token);
    }
    return found;
  }

  [[nodiscard]] float floor() const {
    std::vector<float> refined;
    for (const TokenId token : seeds()) refined.push_back(logits_[token] + correction(token));
    return args_.floor_under(highest_at(std::move(refined), args_.top_k(row_) - 1));
  }

  [[nodiscard]] RoughError error_of(TokenId token) const {
    RoughError error;
    for (int group = 0; group < std::ssize(moments_); ++group) {
      error.add_group(to_float(args_.remainders.scale(token, group)), moments_[group]);
    }
    return error;
  }

  [[nodiscard]] float correction(TokenId token) const {
    const uint32_t* words = args_.remainders.words(token);
    float total = 0;
    for (int group = 0; group < std::ssize(offsets_); ++group) {
      float sum = -offsets_[group];
      const int end = std::min((group + 1) * kTileWordRows, args_.remainders.inputs / 8);
      for (int word = group * kTileWordRows; word < end; ++word) {
        float of_word = 0;
        for (int input = 0; input < 8; ++input)
          of_word += Remainders::int4_level(words[word] >> code_shift(4, input)) * to_float(x_[8 * word + input]);
        sum += of_word;
      }
      total += sum * to_float(args_.remainders.scale(token, group));
    }
    return total;
  }

  const RefineArgs& args_;
  int row_;
  std::span<float> logits_;
  std::span<const Bf16> x_;
  std::vector<GroupMoments> moments_;
  // For each quantization group, the sum of (dither - 8) * x; the dither is a pseudo-random offset that was added to
  // the weights. correction() sums (code - 8) * x and subtracts this, which leaves the sum of (code - dither) * x.
  std::vector<float> offsets_;
};

}  // namespace

void refine_logits(const RefineArgs& args, ThreadPool& threads) {
  for (int index = 0; index < args.rows; ++index) {
    const Row row(args, index);
    args.settings == nullptr ? row.refine_seeds() : row.refine_contenders(threads);
  }
}

}  // namespace ampflash::cpu
