// Describes a rank's shard of a matrix, fused from one or more of a checkpoint's linear modules, and repacks that shard
// into the tiles that the matmul kernels read.
#pragma once

#include <span>
#include <vector>

#include "weights/arrangement.h"

namespace ampflash {

// A range of one module's output channels. The range may reach past the module's end, and the extra channels then get
// zero weights. This lets all ranks' shards of the vocabulary have the same size.
struct MatrixPart {
  StoredLinear stored;
  Range outputs;
};

enum class Join : uint8_t { kStacked, kInterleaved };

class MatrixRecipe {
 public:
  // `join` says whether the parts' output channels follow each other part by part, or alternate. Parts that alternate
  // must have equally many outputs. Weights with more bits than `float_codec` are quantized to that format.
  MatrixRecipe(std::vector<MatrixPart> parts, Join join, Range inputs, Codec float_codec = Codec::kBf16);
  // An embedding or LM head may be quantized to 8 bits and stored as two halves. This is the recipe for the high four
  // bits, as an int4 matrix, for the token ids in `tokens`.
  static MatrixRecipe coarse_half(const StoredLinear& table, Range tokens);
  // A recipe for each of a layer's experts, all with one format and size.
  static std::vector<MatrixRecipe> alike(const std::vector<std::vector<MatrixPart>>& experts, Join join, Range inputs,
                                         Codec float_codec);

  // The matrix's dimensions and format. Its device pointers are null; the Loader sets them in its copy.
  [[nodiscard]] const Matrix& shape() const { return shape_; }
  [[nodiscard]] const std::vector<int32_t>& order() const { return arrangement_.order; }

  // The recipes on which to call pack_tile(). If the matrix has several formats, there is one for each entry of
  // shape().parts. Otherwise it is just this recipe.
  [[nodiscard]] std::span<const MatrixRecipe> sections() const {
    return sections_.empty() ? std::span(this, 1) : sections_;
  }

  void prefetch() const;
  void pack_tile(int strip, int step, std::byte* tile) const;

 private:
  // The matrix is stored in strips of 128 output channels. A Run says which channels of one module lie in a strip, and
  // where.
  struct Run {
    const StoredLinear* stored;
    Range outputs;
    int first_column;
    int column_step;
  };

  MatrixRecipe(std::vector<MatrixPart> parts, Range inputs, Codec float_codec, Q40As q4_0);
  [[nodiscard]] std::vector<const StoredLinear*> modules() const;
  void adopt(Arrangement arrangement);
  void divide(std::vector<std::vector<MatrixPart>> sections, Codec float_codec);

  [[nodiscard]] std::vector<Run> runs_of(int strip) const;
  // Repacking may reorder and pad the input channels. Returns the module's input channel that ends up at `position`, or
  // kNoInput for padding.
  [[nodiscard]] int input_at(int position) const;
  [[nodiscard]] WordBlock words_of(const Run& run, int step) const;
  void gather_codes(const Run& run, int step, uint32_t* words) const;
  void round_run(const Run& run, int step, std::byte* tile) const;
  void pack_groups(const Run& run, int step, std::byte* tile) const;

  std::vector<MatrixPart> parts_;
  Join join_;
  Range inputs_;
  Arrangement arrangement_;
  Matrix shape_;
  std::vector<MatrixRecipe> sections_;
  bool is_coarse_half_ = false;
};

}  // namespace ampflash
