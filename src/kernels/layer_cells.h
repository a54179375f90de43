// Small elementwise operations on activations. Each is a functor that Backend::for_cells calls for every pair of
// indices in a 2-D range.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/activations.h"

namespace ampflash {

AMPFLASH_HOST_DEVICE inline Bf16 narrowed(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return {bits};
#else
  return to_bf16(value);
#endif
}

// out = x * scale
struct ScaleRows {
  Bf16* out = nullptr;
  int64_t out_stride = 0;
  const Bf16* x = nullptr;
  int64_t x_stride = 0;
  float scale = 1;

  AMPFLASH_HOST_DEVICE void operator()(int row, int dim) const {
    out[row * out_stride + dim] = narrowed(to_float(x[row * x_stride + dim]) * scale);
  }
};

// Copies row rows[i] of `x` to row i of `out`. The elements may have any type: `width` is a row's size in 2-byte units.
struct GatherRows {
  static constexpr int kMost = 32;

  void* out = nullptr;
  const void* x = nullptr;
  int64_t width = 0;
  std::array<int32_t, kMost> rows{};

  AMPFLASH_HOST_DEVICE void operator()(int index, int unit) const {
    memcpy(static_cast<uint16_t*>(out) + index * width + unit,
           static_cast<const uint16_t*>(x) + rows[index] * width + unit, sizeof(uint16_t));
  }
};

// out = clamp(x, low, high)
struct ClampRows {
  Bf16* out = nullptr;
  const Bf16* x = nullptr;
  int64_t stride = 0;
  float low = 0;
  float high = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int dim) const {
    out[row * stride + dim] = narrowed(fminf(fmaxf(to_float(x[row * stride + dim]), low), high));
  }
};

// Mixes the per-layer embeddings (`inputs`) with a projection of the main embedding. For each row and layer:
// inputs = (norm(projected * projected_scale) + inputs * sqrt(size)) / sqrt(2)
struct MixLayerInputs {
  Bf16* inputs = nullptr;  // [row][layer][size], like `projected`
  const Bf16* projected = nullptr;
  int layers = 0;
  int size = 0;
  float projected_scale = 1;
  const float* norm = nullptr;
  float epsilon = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int layer) const {
    const int64_t first = (int64_t{row} * layers + layer) * size;
    float squares = 0;
    for (int dim = 0; dim < size; ++dim) {
      const float value = to_float(projected[first + dim]) * projected_scale;
      squares += value * value;
    }
    const float factor = projected_scale / sqrtf(squares / static_cast<float>(size) + epsilon);
    const float input_scale = sqrtf(static_cast<float>(size));
    for (int dim = 0; dim < size; ++dim) {
      const float normed = to_float(projected[first + dim]) * factor * norm[dim];
      inputs[first + dim] = narrowed((normed + to_float(inputs[first + dim]) * input_scale) * sqrtf(0.5F));
    }
  }
};

// gates = gelu(gates) * inputs
struct GateLayerInputs {
  Bf16* gates = nullptr;
  int64_t size = 0;
  const Bf16* inputs = nullptr;
  int64_t input_stride = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int dim) const {
    Bf16& gate = gates[row * size + dim];
    gate = narrowed(gated(Epilogue::kGatedGelu, to_float(gate), to_float(inputs[row * input_stride + dim])));
  }
};

// Gated attention's last step: x *= sigmoid(gates). Launched over (rows, width / kDims).
struct GateHeads {
  static constexpr int kDims = 8;

  Bf16* x = nullptr;  // its rows are aligned to 16 bytes, like those of `gates`
  int64_t width = 0;
  const Bf16* gates = nullptr;
  int64_t gate_stride = 0;
  PartialSums gate_sums;  // `gates` may arrive as split-K partial sums

  AMPFLASH_HOST_DEVICE void operator()(int row, int block) const {
    struct alignas(16) Block {
      Bf16 at[kDims];
    };
    Block* place = reinterpret_cast<Block*>(x + row * width) + block;
    Block values = *place;
    float sums[kDims]{};
    for (int part = 0; part < gate_sums.count; ++part) {
      const Block term = reinterpret_cast<const Block*>(gates + part * gate_sums.stride + row * gate_stride)[block];
      for (int i = 0; i < kDims; ++i) sums[i] += to_float(term.at[i]);
    }
    for (int i = 0; i < kDims; ++i) values.at[i] = narrowed(to_float(values.at[i]) / (1 + expf(-sums[i])));
    *place = values;
  }
};

// The DFlash2 drafter's causal 1-D convolution over each sequence's draft tokens (a block), in place. The filter
// differs for each token: it is `coefficients` plus that token's `offsets`. The loop runs from the last row to the
// first, so that a row is overwritten only after all later rows have read it.
struct ConvolveBlocks {
  Bf16* x = nullptr;  // [block][row][width]
  int block_rows = 0;
  int width = 0;
  int length = 0;
  int group_size = 0;
  const float* coefficients = nullptr;  // [length][width], where `length` is the number of filter taps
  const Bf16* offsets = nullptr;        // [row][length][width / group_size]; one for each group of dimensions
  int64_t offset_stride = 0;            // between consecutive rows of `offsets`

  AMPFLASH_HOST_DEVICE void operator()(int block, int dim) const {
    // kBatch rows are computed before any of them is stored. A GPU can then overlap their loads, which it could not do
    // across a store to `x`.
    constexpr int kBatch = 8;
    Bf16* column = x + int64_t{block} * block_rows * width + dim;
    const Bf16* own_offsets = offsets + int64_t{block} * block_rows * offset_stride;
    for (int last = block_rows - 1; last >= 0; last -= kBatch) {
      float sums[kBatch]{};
      for (int lag = 0; lag < length; ++lag) {
        const float coefficient = coefficients[lag * width + dim];
        const int group = (lag * width + dim) / group_size;
        for (int i = 0; i < kBatch; ++i) {
          const int64_t row = std::max(last - i, 0);
          const float tap = coefficient + to_float(own_offsets[row * offset_stride + group]);
          const float value = to_float(column[std::max<int64_t>(row - lag, 0) * width]);
          sums[i] += row >= lag ? tap * value : 0;
        }
      }
      for (int i = 0; i < kBatch; ++i) {
        if (i <= last) column[int64_t{last - i} * width] = narrowed(sums[i]);
      }
    }
  }
};

}  // namespace ampflash
