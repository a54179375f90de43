// A mixture-of-experts block on the CPU. Each expert's rows are gathered, and go through the ordinary matmul.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <vector>

#include "kernels/cpu/operations.h"
#include "kernels/expert_choice.h"

namespace ampflash::cpu {
namespace {

float score_of(const ExpertsArgs& args, int64_t row, int64_t expert) {
  const int hidden = args.routed.gate_up.inputs;
  const Bf16* x = args.router_x + row * hidden;
  return std::inner_product(x, x + hidden, args.router.weights + expert * hidden, 0.0F, std::plus(),
                            [](Bf16 a, Bf16 b) { return to_float(a) * to_float(b); });
}

// Chooses the row's experts. Writes their indices to `chosen`, and their weights in the row's sum to args.weights[row].
void route_row(const ExpertsArgs& args, int64_t row, int* chosen) {
  const Router& router = args.router;
  std::vector<uint32_t> keys(router.experts);
  for (int expert = 0; expert < router.experts; ++expert)
    keys[expert] = expert_key(score_of(args, row, expert), expert);
  std::ranges::partial_sort(keys, keys.begin() + router.chosen, std::greater());
  ExpertWeights& weights = args.weights[row];
  float total = 0;
  for (int i = 0; i < router.chosen; ++i) {
    chosen[i] = expert_of_key(keys[i]);
    total += weights.routed[i] = std::exp(score_of_key(keys[i]) - score_of_key(keys[0]));
  }
  for (int i = 0; i < router.chosen; ++i)
    weights.routed[i] *= (router.scales != nullptr ? router.scales[chosen[i]] : 1) / total;
  weights.shared = router.gates_shared ? 1 / (1 + std::exp(-score_of(args, row, router.experts))) : 1;
}

void run_mlp(const ExpertsArgs& args, const GatedMlp& mlp, int rows, ThreadPool& threads) {
  const auto matmul = [&](Bf16* out, int width, const Bf16* x, const Matrix& weights, Epilogue epilogue) {
    linear(
        {out, width, x, weights.inputs, rows, weights, epilogue, /*row_invariant=*/true, args.arithmetic_of(weights)},
        threads);
  };
  matmul(mlp.activated, mlp.down.inputs, mlp.x, mlp.gate_up, args.activation);
  matmul(mlp.out, mlp.down.outputs, mlp.activated, mlp.down, Epilogue::kBf16);
}

void run_expert(const ExpertsArgs& args, int expert, const std::vector<int>& pairs, ThreadPool& threads) {
  const GatedMlp& all = args.routed;
  const int64_t hidden = all.gate_up.inputs;
  const auto rows = static_cast<int>(pairs.size());
  std::vector<Bf16> values(rows * hidden);  // the expert's input, and then its output
  const int64_t width = all.down.inputs;
  std::vector<Bf16> activated(rows * width);
  for (int i = 0; i < rows; ++i)
    std::copy_n(all.x + pairs[i] / args.router.chosen * hidden, hidden, &values[i * hidden]);
  run_mlp(args,
          {values.data(), matrix_of_expert(all.gate_up, expert), matrix_of_expert(all.down, expert), activated.data(),
           values.data()},
          rows, threads);
  for (int i = 0; i < rows; ++i) {
    std::copy_n(&activated[i * width], width, all.activated + pairs[i] * width);
    std::copy_n(&values[i * hidden], hidden, all.out + pairs[i] * hidden);
  }
}

struct RowSums {
  RowSums(const ExpertOutputs& outputs, int64_t row, int64_t width) : routed(width), shared(width) {
    const auto add = [&](std::vector<float>& sum, const Bf16* term, float weight) {
      for (int dim = 0; dim < width && weight != 0; ++dim) sum[dim] += weight * to_float(term[dim]);
    };
    const ExpertWeights* weights = outputs.weights;
    for (int i = 0; i < outputs.chosen; ++i)
      add(routed, outputs.routed + row * outputs.routed_stride + i * width,
          weights != nullptr ? weights[row].routed[i] : 1);
    add(shared, outputs.shared + row * outputs.shared_stride, weights != nullptr ? weights[row].shared : 1);
  }

  void store_added(Bf16* out) const {
    std::ranges::transform(routed, shared, out, [](float a, float b) { return to_bf16(a + b); });
  }

  std::vector<float> routed;
  std::vector<float> shared;
};

void normalize(std::vector<float>& values, const float* gains, float epsilon) {
  const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
  const float factor = 1 / std::sqrt(squares / static_cast<float>(values.size()) + epsilon);
  for (size_t dim = 0; dim < values.size(); ++dim) values[dim] *= factor * gains[dim];
}

}  // namespace

void experts(const ExpertsArgs& args, ThreadPool& threads) {
  const int rows = args.used_rows != nullptr ? std::min(*args.used_rows, args.rows) : args.rows;
  std::fill_n(args.weights, args.rows, ExpertWeights{});
  std::vector<int> chosen(size_t{1} * rows * args.router.chosen);
  threads.for_each(rows, [&](int64_t row) { route_row(args, row, &chosen[row * args.router.chosen]); });
  std::vector<std::vector<int>> pairs(args.router.experts);
  for (int pair = 0; pair < std::ssize(chosen); ++pair) pairs[chosen[pair]].push_back(pair);
  int distinct = 0;
  for (int expert = 0; expert < args.router.experts; ++expert) {
    if (pairs[expert].empty()) continue;
    run_expert(args, expert, pairs[expert], threads);
    ++distinct;
  }
  if (args.distinct != nullptr) *args.distinct = distinct;
  if (args.shared.x != nullptr) run_mlp(args, args.shared, args.rows, threads);
}

void sum_experts(const SumExpertsArgs& args, ThreadPool& threads) {
  threads.for_each(args.rows, [&](int64_t row) {
    const RowSums sums(args.outputs, row, args.width);
    if (args.outputs.routed_norm == nullptr) {
      sums.store_added(args.out + row * args.width);
      return;
    }
    std::ranges::transform(sums.routed, args.out + 2 * row * args.width, to_bf16);
    std::ranges::transform(sums.shared, args.out + (2 * row + 1) * args.width, to_bf16);
  });
}

void expert_norm(const ExpertNormArgs& args, ThreadPool& threads) {
  AddNormArgs norm = args.norm;
  std::vector<Bf16> branch;
  if (args.outputs.routed != nullptr) {
    branch.resize(size_t{1} * norm.rows * norm.width);
    norm.branch = branch.data();
    threads.for_each(norm.rows, [&](int64_t row) {
      RowSums sums(args.outputs, row, norm.width);
      if (args.outputs.routed_norm != nullptr) {
        normalize(sums.routed, args.outputs.routed_norm, norm.epsilon);
        normalize(sums.shared, args.outputs.shared_norm, norm.epsilon);
      }
      sums.store_added(&branch[row * norm.width]);
    });
  }
  add_norm(norm, threads);
  if (args.copies[0].normed == nullptr) return;
  threads.for_each(norm.rows, [&](int64_t row) {
    for (const NormedCopy& copy : args.copies) {
      std::vector<float> values(norm.residual + row * norm.width, norm.residual + (row + 1) * norm.width);
      normalize(values, copy.gains, norm.epsilon);
      std::ranges::transform(values, copy.normed + row * norm.width, to_bf16);
    }
  });
}

}  // namespace ampflash::cpu
