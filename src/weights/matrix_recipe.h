// How a rank's matrix is put together from stored modules, and the packing of it into tiles.
#pragma once

#include <vector>

#include "kernels/matrix.h"
#include "weights/stored_linear.h"

namespace ampflash {

struct Range {
  int first = 0;
  int count = 0;
};

// Outputs past the module's last are zero, which lets the shards of a vocabulary be equal.
struct MatrixPart {
  StoredLinear stored;
  Range outputs;
};

enum class Join : uint8_t { kStacked, kInterleaved };

class MatrixRecipe {
 public:
  // Throws if the parts cannot share one format. Interleaved parts have equal counts. Parts stored in floating point
  // are rounded to `float_codec`.
  MatrixRecipe(std::vector<MatrixPart> parts, Join join, Range inputs, Codec float_codec = Codec::kBf16);

  // Without its tiles.
  [[nodiscard]] const Matrix& shape() const { return shape_; }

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

  [[nodiscard]] MatrixFormat common_format(Codec float_codec) const;
  [[nodiscard]] std::vector<Run> runs_of(int strip) const;
  void round_run(const Run& run, int step, std::byte* tile) const;
  void pack_groups(const Run& run, int step, std::byte* tile) const;

  std::vector<MatrixPart> parts_;
  Join join_;
  Range inputs_;
  Matrix shape_;
};

}  // namespace ampflash
