// How a rank's matrix is put together from stored modules, and the packing of it into tiles.
#pragma once

#include <vector>

#include "weights/arrangement.h"

namespace ampflash {

// Outputs past the module's last are zero, which lets the shards of a vocabulary be equal.
struct MatrixPart {
  StoredLinear stored;
  Range outputs;
};

enum class Join : uint8_t { kStacked, kInterleaved };

class MatrixRecipe {
 public:
  // Interleaved parts have equal counts. Parts stored in more bits than `float_codec` has are rounded to it.
  MatrixRecipe(std::vector<MatrixPart> parts, Join join, Range inputs, Codec float_codec = Codec::kBf16);

  // Without its tiles and its order.
  [[nodiscard]] const Matrix& shape() const { return shape_; }
  [[nodiscard]] const std::vector<int32_t>& order() const { return arrangement_.order; }

  void prefetch() const;
  void pack_tile(int strip, int step, std::byte* tile) const;

 private:
  // Consecutive outputs of one part, and the columns of a strip that they go to.
  struct Run {
    const StoredLinear* stored;
    Range outputs;
    int first_column;
    int column_step;
  };

  [[nodiscard]] std::vector<Run> runs_of(int strip) const;
  // The module's input that a place in the tiles holds, or kNoInput.
  [[nodiscard]] int input_at(int place) const;
  [[nodiscard]] WordBlock words_of(const Run& run, int step) const;
  void gather_codes(const Run& run, int step, uint32_t* words) const;
  void round_run(const Run& run, int step, std::byte* tile) const;
  void pack_groups(const Run& run, int step, std::byte* tile) const;

  std::vector<MatrixPart> parts_;
  Join join_;
  Range inputs_;
  Arrangement arrangement_;
  Matrix shape_;
};

}  // namespace ampflash
