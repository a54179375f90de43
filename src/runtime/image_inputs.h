// What images add to a forward pass: their embeddings, their attention mask, and the RoPE positions of their tokens and
// of all later ones.
#pragma once

#include <optional>
#include <vector>

#include "backend/mirrored.h"
#include "models/pass.h"
#include "models/vision_tower.h"
#include "runtime/checked_spec.h"

namespace ampflash {

// Throws InvalidRequest unless the request's images fit its prompt and the vision tower.
void check_images(const Request& request, const std::optional<VisionSpec>& vision);

class ImageInputs {
 public:
  ImageInputs(Backend& backend, Arena& arena, Scratch& scratch, const CheckedSpec& checked, const VisionSpec& spec,
              VisionTower& tower);

  // Runs the tower on the images that the prefill step's chunks overlap, and adds the results to `pass`. The embeddings
  // lie in shared scratch memory, so they last only until a decoder layer runs.
  void add_to_prefill(const Step& step, Pass& pass);
  // Uploads each sequence's offset from KV cache positions to RoPE positions, for a decoding round. `slot` picks the
  // pinned host buffer.
  void upload_round(const Step& step, int slot);
  [[nodiscard]] RopePositions round_positions() const { return {multimodal_rope_ ? offsets_.device() : nullptr}; }

 private:
  struct ImageKey {
    RequestId request;
    std::array<uint32_t, 8> digest;

    bool operator==(const ImageKey&) const = default;
  };

  void place_buffers(Arena& arena, size_t max_rows);
  void encode_images(const Step& step);
  void upload_spans(const Step& step) const;
  void upload_axes(const Step& step);
  void upload_offsets(std::vector<int32_t> offsets, int slot);

  Backend& backend_;
  const VisionSpec& spec_;
  VisionTower& tower_;
  int64_t width_;
  bool multimodal_rope_;
  Bf16* whole_image_;  // the tower's output for the image that it encoded last
  // Which image `whole_image_` holds, so that the next step can reuse it if a prefill chunk ends inside that image.
  // Never set for images with bidirectional attention, since no chunk ends inside those.
  std::optional<ImageKey> encoded_;
  Bf16* features_ = nullptr;  // [rows of the step][width_]; only the images' rows are written
  std::vector<ImageRows> placed_;
  KeySpan* spans_;
  int32_t* axes_;
  Mirrored<int32_t> offsets_;
  std::vector<int32_t> uploaded_offsets_;
};

}  // namespace ampflash
