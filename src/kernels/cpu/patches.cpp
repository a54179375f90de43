#include <array>
#include <functional>
#include <numeric>
#include <span>

#include "kernels/cpu/operations.h"

namespace ampflash::cpu {
namespace {

float inverse_rms(std::span<const float> values, float epsilon) {
  const float squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0F);
  return 1 / std::sqrt(squares / static_cast<float>(values.size()) + epsilon);
}

}  // namespace

void rope_patches(const RopePatchesArgs& args, ThreadPool& threads) {
  threads.for_each(args.patches, [&](int64_t patch) {
    std::array<float, kMaxPatchHeadDim> values{};
    for (int head = 0; head < 3 * args.heads; ++head) {
      Bf16* data = args.head(static_cast<int>(patch), head);
      for (int dim = 0; dim < args.head_dim; ++dim) values[dim] = to_float(data[dim]);
      const float factor = inverse_rms(std::span(values).first(args.head_dim), args.epsilon);
      for (int pair = 0; pair < args.head_dim / 2; ++pair)
        args.norm_and_rope(static_cast<int>(patch), head, pair, factor);
    }
  });
}

void pool_patches(const PoolPatchesArgs& args, ThreadPool& threads) {
  threads.for_each(args.tokens, [&](int64_t token) {
    std::array<float, kMaxHiddenSize> values{};
    for (int dim = 0; dim < args.width; ++dim) values[dim] = args.value(static_cast<int>(token), dim);
    const float factor = inverse_rms(std::span(values).first(args.width), args.epsilon);
    for (int dim = 0; dim < args.width; ++dim) args.out[token * args.width + dim] = to_bf16(values[dim] * factor);
  });
}

void add_layer_norm(const AddLayerNormArgs& args, ThreadPool& threads) {
  threads.for_each(args.rows, [&](int64_t row) { args.run_row(static_cast<int>(row), 0, 1, std::identity{}); });
}

}  // namespace ampflash::cpu
