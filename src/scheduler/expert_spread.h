#pragma once

namespace ampflash {

// Predicts how many distinct experts a layer reads for a round's rows (tokens), and learns that from past rounds.
//
// If n rows chose their experts independently, they would read experts * (1 - (1 - chosen / experts) ^ n). Real rows
// choose the same experts more often, above all within a sequence. So the formula is used with a smaller n, namely
// sequences ^ a * (rows / sequences) ^ b. The exponents are learned: a is `across_sequences_`, b `within_sequence_`.
class ExpertSpread {
 public:
  ExpertSpread() = default;  // a model without experts
  ExpertSpread(int experts, int chosen) : experts_(experts), chosen_(chosen) {}

  // The predicted number of distinct experts that a layer reads for all the rows, less the `chosen` that one row needs.
  [[nodiscard]] double extra_experts(int sequences, int rows) const;
  // Learns from a finished round, whose layers each read `distinct` experts on average.
  void learn(int sequences, int rows, double distinct);

 private:
  [[nodiscard]] double miss_chance() const { return 1 - chosen_ / experts_; }

  double experts_ = 0;
  double chosen_ = 0;
  double across_sequences_ = 0.9;
  double within_sequence_ = 0.68;  // fits a published routing trace of Qwen3.6-35B-A3B
};

}  // namespace ampflash
