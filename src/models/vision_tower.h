// The interface of the vision encoders (towers), and the steps that they share. Every rank runs the whole tower, which
// is faster than sharding it and all-reducing.
#pragma once

#include <initializer_list>
#include <string>
#include <vector>

#include "models/image.h"
#include "models/source.h"
#include "models/vision.h"

namespace ampflash {

struct TowerSource : ModelSource {
  const VisionSpec& spec;
  Backend& backend;
  Loader& matrices;  // loads the weight matrices; `loader` loads everything else
  bool on_host;      // `matrices` loads to host memory, from where each matrix is copied to the card when it is needed
  int text_width;
};

class VisionTower : NoCopy {
 public:
  virtual ~VisionTower() = default;

  // Allocates the working buffers of `encode` from `arena`. Other code may overwrite them between calls of `encode`.
  void place_buffers(Arena& arena);
  // Queues the work that writes the image's embeddings to `features`, whose shape is [tokens][text_width].
  virtual void encode(const Image& image, Bf16* features) const = 0;

 protected:
  // The buffers that every tower needs. All but `wide` have the shape [patches][hidden size].
  struct Buffers {
    float* residual;
    Bf16* normed;
    Bf16* branch;
    Bf16* wide;  // reused for the patches' pixels, the QKV projection and the MLP's activations
  };

  // `wide_widths` lists the widths of the rows that `Buffers::wide` must hold. Throws unless the kernels support them.
  VisionTower(const TowerSource& source, int patches_per_token, int hidden_size,
              std::initializer_list<int> wide_widths);

  Matrix load_matrix(const TowerSource& source, const std::string& module, int outputs, int inputs);
  static LayerNorm load_layer_norm(const TowerSource& source, const std::string& module, int size, float epsilon);
  // RoPE's cosines and sines for each x or y coordinate of a patch: [coordinate][head_dim / 4][2]. Throws if the
  // kernels do not support `shape.head_dim`.
  static const float* load_rope_table(const TowerSource& source, const VitShape& shape);

  // Writes the image's patches, of `side` x `side` pixels, to `Buffers::wide`. Each is repeated `frames` times, for a
  // tower that takes video.
  void cut_patches(const Image& image, PatchGrid grid, int side, int frames = 1) const;
  // Embedding lookup: writes row indices[i] of `table` to row i of `Buffers::branch`.
  void look_up(const Matrix& table, const std::vector<int32_t>& indices) const;
  // out = x * transpose(weights). The rows of `out` lie `out_stride` values apart; 0 means `weights.outputs`.
  void project(Bf16* out, const Bf16* x, const Matrix& weights, int rows, int64_t out_stride = 0) const;
  // Attention among all of an image's patches. The rows of `q`, `k` and `v` lie 3 * heads * head_dim apart.
  void attend(Bf16* out, Bf16* q, Bf16* k, Bf16* v, int patches, const VitShape& shape, float scale) const;

  [[nodiscard]] Backend& backend() const { return backend_; }
  [[nodiscard]] const VisionSpec& vision() const { return vision_; }
  [[nodiscard]] const Buffers& buffers() const { return buffers_; }

 private:
  [[nodiscard]] Matrix fetched(Matrix matrix) const;

  Backend& backend_;
  const VisionSpec& vision_;
  bool on_host_;
  size_t max_patches_;
  int hidden_size_;
  int wide_width_;
  size_t largest_matrix_ = 0;
  Buffers buffers_{};
  uint8_t* pixels_ = nullptr;
  int32_t* indices_ = nullptr;
  int32_t* extent_ = nullptr;            // {0, the image's patch count}: the attention kernel's range of rows
  std::byte* fetched_matrix_ = nullptr;  // with `on_host_`, the card's copy of the matrix in use
};

}  // namespace ampflash
