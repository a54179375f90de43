// The vision towers' operations that need a sum over a row, for a norm; the elementwise ones are in patch_cells.h. Each
// row is one patch of an image. RopePatchesArgs and PoolPatchesArgs need the patches in raster order.
#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/layer_cells.h"

namespace ampflash {

inline constexpr int kMaxPatchHeadDim = 128;

// Applies RMSNorm to each head in place, and 2D RoPE to queries and keys. RoPE's position is the patch's column for the
// first half of a head, and its row for the second. Within a half, dimension j pairs with j + head_dim / 4.
struct RopePatchesArgs {
  // The output of the K, V and Q projections. Shape: [patches][3 (keys, values, queries)][heads][head_dim].
  Bf16* kvq = nullptr;
  int patches = 0;
  int columns = 0;
  int heads = 0;
  int head_dim = 0;
  const float* q_norm = nullptr;
  const float* k_norm = nullptr;
  float epsilon = 0;
  // RoPE's cosines and sines for each x or y coordinate of a patch. Shape: [coordinates][head_dim / 4][2].
  const float* rope_table = nullptr;

  // `index` runs over the key heads, then the value heads, then the query heads.
  [[nodiscard]] AMPFLASH_HOST_DEVICE Bf16* head(int patch, int index) const {
    return kvq + (int64_t{patch} * 3 * heads + index) * head_dim;
  }

  // Normalises one pair of a head's dimensions, and applies RoPE if the head is a key or query. `factor` is the head's
  // inverse RMS.
  AMPFLASH_HOST_DEVICE void norm_and_rope(int patch, int index, int pair, float factor) const {
    const int quarter = head_dim / 4;
    const int low = pair / quarter * 2 * quarter + pair % quarter;
    Bf16* data = head(patch, index);
    float a = to_float(data[low]) * factor;
    float b = to_float(data[low + quarter]) * factor;
    if (index / heads != 1) {
      const float* norm = index < heads ? k_norm : q_norm;
      const int place = pair < quarter ? patch % columns : patch / columns;
      const float* cos_sin = rope_table + int64_t{2} * (place * quarter + pair % quarter);
      const float weighted = a * norm[low];
      b *= norm[low + quarter];
      a = weighted * cos_sin[0] - b * cos_sin[1];
      b = b * cos_sin[0] + weighted * cos_sin[1];
    }
    data[low] = narrowed(a);
    data[low + quarter] = narrowed(b);
  }
};

// Average-pools each square of patches into one image token: rms_norm((mean * sqrt(width) - bias) * scale).
struct PoolPatchesArgs {
  Bf16* out = nullptr;             // [token][width]
  const float* patches = nullptr;  // [patch][width]
  int tokens = 0;
  int columns = 0;  // the image's width in patches
  int side = 0;     // each token pools `side` x `side` patches
  int width = 0;
  const float* bias = nullptr;  // `bias` and `scale` are both given or both null
  const float* scale = nullptr;
  float epsilon = 0;

  // One element of a pooled token, before the RMSNorm.
  [[nodiscard]] AMPFLASH_HOST_DEVICE float value(int token, int dim) const {
    const int first = token / (columns / side) * side * columns + token % (columns / side) * side;
    float sum = 0;
    for (int index = 0; index < side * side; ++index) {
      sum += patches[int64_t{first + index / side * columns + index % side} * width + dim];
    }
    const float mean = sum * sqrtf(static_cast<float>(width)) / static_cast<float>(side * side);
    return bias == nullptr ? mean : (mean - bias[dim]) * scale[dim];
  }
};

struct LayerNorm {
  const float* weight = nullptr;
  const float* bias = nullptr;
  float epsilon = 0;
};

// The fused residual add and LayerNorm: residual += branch + branch_bias;  normed = norm(residual)
struct AddLayerNormArgs {
  Bf16* normed = nullptr;  // [rows][width], like `residual` and `branch`; may equal `branch`
  float* residual = nullptr;
  const Bf16* branch = nullptr;
  const float* branch_bias = nullptr;  // optional
  int rows = 0;
  int width = 0;
  LayerNorm norm;
  bool starts_stream = false;  // ignore the old contents of `residual`

  // Adds and normalises one row, which `step` threads may share. Each handles dimensions first, first + step, and so
  // on. total(x) must return the sum of x over those threads.
  template <typename Total>
  AMPFLASH_HOST_DEVICE void run_row(int row, int first, int step, const Total& total) const {
    const int64_t start = int64_t{row} * width;
    float* values = residual + start;
    float sum = 0;
    for (int dim = first; dim < width; dim += step) {
      const float added = to_float(branch[start + dim]) + (branch_bias != nullptr ? branch_bias[dim] : 0);
      sum += values[dim] = starts_stream ? added : values[dim] + added;
    }
    const float mean = total(sum) / static_cast<float>(width);
    float squares = 0;
    for (int dim = first; dim < width; dim += step) squares += (values[dim] - mean) * (values[dim] - mean);
    const float factor = 1 / sqrtf(total(squares) / static_cast<float>(width) + norm.epsilon);
    for (int dim = first; dim < width; dim += step)
      normed[start + dim] = narrowed((values[dim] - mean) * factor * norm.weight[dim] + norm.bias[dim]);
  }
};

}  // namespace ampflash
