// The vision towers' elementwise operations, as functors for Backend::for_cells. A row is one patch of an image.
#pragma once

#include <array>
#include <cmath>
#include <numbers>

#include "kernels/layer_cells.h"

namespace ampflash {

inline constexpr int kChannels = 3;

// The order of an image's patches: squares of `group` x `group` patches in raster order, and raster order again within
// each square. A `group` of 1 gives plain raster order.
struct PatchGrid {
  int columns = 0;
  int rows = 0;
  int group = 1;

  [[nodiscard]] int patches() const { return columns * rows; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int x(int patch) const {
    return patch / (group * group) % (columns / group) * group + patch % group;
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int y(int patch) const {
    return patch / (group * columns) * group + patch / group % group;
  }
};

// Cuts an image into patches of `side` x `side` pixels, and normalises each byte: (byte / 255 - mean) / deviation. A
// patch has the shape [channels][frames][side][side] with `channels_first`, and otherwise [side][side][channels]. A
// tower made for video expects several frames, so the image is repeated `frames` times.
struct CutPatches {
  Bf16* out = nullptr;
  const uint8_t* pixels = nullptr;  // [y][x][channels]
  PatchGrid grid;
  int side = 0;
  int frames = 1;
  bool channels_first = false;
  std::array<float, kChannels> mean{};
  std::array<float, kChannels> deviation{};

  [[nodiscard]] AMPFLASH_HOST_DEVICE int width() const { return kChannels * frames * side * side; }

  AMPFLASH_HOST_DEVICE void operator()(int patch, int index) const {
    const int channel = channels_first ? index / (frames * side * side) : index % kChannels;
    const int pixel = channels_first ? index % (side * side) : index / kChannels;
    const int64_t line = grid.y(patch) * side + pixel / side;
    const uint8_t level = pixels[((line * grid.columns + grid.x(patch)) * side + pixel % side) * kChannels + channel];
    out[int64_t{patch} * width() + index] =
        narrowed((static_cast<float>(level) / 255 - mean[channel]) / deviation[channel]);
  }
};

// Stretches a square table of position embeddings over an image's patches by bilinear interpolation. The table's
// corners fall on the corner patches, as with PyTorch's `align_corners`.
struct InterpolatePositions {
  float* out = nullptr;         // [patch][width]
  const Bf16* table = nullptr;  // [side][side][width]
  PatchGrid grid;
  int side = 0;
  int width = 0;

  AMPFLASH_HOST_DEVICE void operator()(int patch, int dim) const {
    const auto stretched = [&](int place, int size) {
      return static_cast<float>(place * (side - 1)) / static_cast<float>(std::max(size - 1, 1));
    };
    const float x = stretched(grid.x(patch), grid.columns);
    const float y = stretched(grid.y(patch), grid.rows);
    float sum = 0;
    for (int corner = 0; corner < 4; ++corner) {
      const int column = static_cast<int>(x) + corner % 2;
      const int row = static_cast<int>(y) + corner / 2;
      if (column >= side || row >= side) continue;
      const float weight = (1 - fabsf(x - static_cast<float>(column))) * (1 - fabsf(y - static_cast<float>(row)));
      sum += weight * to_float(table[(int64_t{row} * side + column) * width + dim]);
    }
    out[int64_t{patch} * width + dim] = sum;
  }
};

// Adds the bias of a fused QKV projection, and applies 2D RoPE to the queries and keys, in place. A call handles one
// pair of a head's dimensions, j and j + head_dim / 2. Pairs with j < head_dim / 4 take the patch's y in the grid as
// their RoPE position, and the others its x.
struct BiasAndRopePatches {
  Bf16* qkv = nullptr;  // [patch][3][width], where `width` is heads * head_dim
  const float* bias = nullptr;
  const float* rope_table = nullptr;  // cosines and sines: [coordinates][head_dim / 4][2]
  PatchGrid grid;
  int width = 0;
  int head_dim = 0;

  AMPFLASH_HOST_DEVICE void operator()(int patch, int index) const {
    const int half = head_dim / 2;
    const int pair = index % half;
    const int low = 2 * index - pair;
    Bf16* data = qkv + int64_t{patch} * 3 * width + low;
    const float a = to_float(data[0]) + bias[low];
    const float b = to_float(data[half]) + bias[low + half];
    const int quarter = half / 2;
    const int place = pair < quarter ? grid.y(patch) : grid.x(patch);
    const float* cos_sin = rope_table + int64_t{2} * (place * quarter + pair % quarter);
    const bool is_value = low >= 2 * width;
    data[0] = narrowed(is_value ? a : a * cos_sin[0] - b * cos_sin[1]);
    data[half] = narrowed(is_value ? b : b * cos_sin[0] + a * cos_sin[1]);
  }
};

// x = activation(x + bias)
struct AddBias {
  enum class Activation : uint8_t { kNone, kTanhGelu, kExactGelu };

  Bf16* x = nullptr;
  const float* bias = nullptr;
  int64_t width = 0;
  Activation activation = Activation::kNone;

  AMPFLASH_HOST_DEVICE void operator()(int row, int dim) const {
    float value = to_float(x[row * width + dim]) + bias[dim];
    if (activation == Activation::kTanhGelu) value = gated(Epilogue::kGatedGelu, value, 1);
    if (activation == Activation::kExactGelu) value *= (1 + erff(value * (std::numbers::sqrt2_v<float> / 2))) / 2;
    x[row * width + dim] = narrowed(value);
  }
};

}  // namespace ampflash
