// Gemma-4's vision encoder (tower). Every rank runs all of it, which is faster than sharding it and all-reducing.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "models/pass.h"
#include "models/source.h"

namespace ampflash {

// python/ampflash/specs/vision.py explains the fields of VisionSpec and Image.
struct VisionSpec {
  CheckpointSpec checkpoint;
  int layers = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int heads = 0;
  int head_dim = 0;
  float norm_epsilon = 0;
  float rope_theta = 0;
  int patch_side = 0;
  int pool_side = 0;
  int max_tokens = 0;
  bool standardize = false;
  bool clipped = false;
  bool bidirectional = false;
  TokenId pad_token = 0;

  [[nodiscard]] int token_side() const { return patch_side * pool_side; }
  // The most patches along either side of an image. It is the number of position embeddings for each axis, and they are
  // stored as a Matrix, so it is rounded up to a multiple of 8.
  [[nodiscard]] int longest_side() const { return round_up(max_tokens * pool_side, 8); }
};

struct Image {
  int first = 0;
  int columns = 0;
  int rows = 0;
  std::vector<uint8_t> pixels;
  std::array<uint32_t, 8> digest{};

  [[nodiscard]] int tokens() const { return columns * rows; }
  [[nodiscard]] int end() const { return first + tokens(); }
};

// Throws unless the kernels support the tower's sizes.
void check_vision(const VisionSpec& spec);

class VisionTower {
 public:
  // `matrices` loads the encoder's weight matrices. With `on_host` they stay in host memory, and `encode` copies them
  // to the card one at a time. The output buffer has room for `max_tokens` image tokens.
  VisionTower(const ModelSource& source, Loader& matrices, bool on_host, const VisionSpec& spec, int text_width,
              int max_tokens);

  // Returns the image's features, with the shape [tokens][text_width]. They are written to the output buffer from row
  // `earlier_tokens` on, after those of earlier images. That buffer is shared scratch memory, so the features last only
  // until a decoder layer runs.
  const Bf16* encode(Backend& backend, const Image& image, int earlier_tokens) const;

 private:
  // In Gemma-4 E2B and E4B, every linear module of the vision encoder has its own bounds for clamping its input and
  // output. So Q, K and V cannot be fused into one matmul.
  struct ClampedLinear {
    Matrix weights;
    std::optional<std::array<float, 4>> bounds;
  };
  struct Layer {
    const float* attention_input_norm;
    std::array<ClampedLinear, 3> kvq;
    const float* q_norm;
    const float* k_norm;
    ClampedLinear attention_output;
    const float* attention_output_norm;
    const float* mlp_input_norm;
    ClampedLinear gate;
    ClampedLinear up;
    ClampedLinear down;
    const float* mlp_output_norm;
  };
  struct Buffers {
    float* residual;
    Bf16* normed;
    Bf16* branch;
    // `pixels`, `kvq` and `gate_up` share memory, since they are never in use together.
    Bf16* pixels;
    Bf16* kvq;
    Bf16* gate_up;
    Bf16* head_outputs;
    // First holds the patches' positions for the `embed` kernel, and later {0, patch count} for the attention kernel.
    int32_t* indices;
    std::byte* matrix;  // with `on_host_`, the device's copy of the weight matrix in use
    Bf16* features;
  };
  class Run;

  Buffers take_buffers(Arena& arena, int tokens) const;

  const VisionSpec& spec_;
  bool on_host_;
  int max_tokens_;
  size_t largest_matrix_ = 0;
  Matrix patch_projection_;
  std::array<Matrix, 2> position_embeddings_;  // one table indexed by a patch's column, one by its row
  const float* rope_table_;
  std::vector<Layer> layers_;
  const float* bias_ = nullptr;
  const float* scale_ = nullptr;
  Matrix projection_;
  Buffers buffers_;
};

}  // namespace ampflash
