#include "runtime/image_inputs.h"

#include <algorithm>

namespace ampflash {
namespace {

// The RoPE position minus `index`, for a text token at `index` in the sequence. The two differ because each earlier
// image has columns * rows tokens, but advances the RoPE position by only max(columns, rows).
int rope_offset(const Sequence& sequence, int index) {
  int offset = 0;
  for (const Image& image : sequence.request().images) {
    if (image.end() <= index) offset += std::max(image.columns, image.rows) - image.tokens();
  }
  return offset;
}

// The time, height and width that RoPE uses for the sequence's token at `index`.
std::array<int32_t, kRopeAxes> rope_axes(const Sequence& sequence, int index) {
  const std::vector<Image>& images = sequence.request().images;
  const int offset = rope_offset(sequence, index);
  const auto image = std::ranges::upper_bound(images, index, {}, &Image::end);
  if (image == images.end() || index < image->first) return {index + offset, index + offset, index + offset};
  const int start = image->first + offset;
  const int token = index - image->first;
  return {start, start + token / image->columns, start + token % image->columns};
}

}  // namespace

void check_images(const Request& request, const std::optional<VisionSpec>& vision) {
  int earliest = 0;
  for (const Image& image : request.images) {
    if (!vision) throw InvalidRequest("this engine takes no images");
    check_range("an image's width in tokens", image.columns, 1, vision->max_tokens);
    check_range("an image's height in tokens", image.rows, 1, vision->max_tokens / image.columns);
    check_range("an image's place", image.first, earliest,
                static_cast<int>(request.prompt.size()) - 1 - image.tokens());
    if (std::ssize(image.pixels) != int64_t{image.tokens()} * vision->token_values()) {
      throw InvalidRequest("an image's pixels do not fill its size");
    }
    earliest = image.end();
  }
}

ImageInputs::ImageInputs(Backend& backend, Arena& arena, Scratch& scratch, const CheckedSpec& checked,
                         const VisionSpec& spec, VisionTower& tower)
    : backend_(backend),
      spec_(spec),
      tower_(tower),
      width_(checked.spec.target.decoder.hidden_size),
      multimodal_rope_(checked.spec.target.decoder.traits().multimodal_rope),
      whole_image_(arena.take<Bf16>(spec.bidirectional ? 0 : spec.max_tokens * width_)),
      spans_(arena.take<KeySpan>(spec.bidirectional ? scratch.max_rows() : 0)),
      axes_(arena.take<int32_t>(multimodal_rope_ ? kRopeAxes * (scratch.max_rows() + kMaxPackedPrompts) : 0)),
      offsets_(backend, arena, checked.limits.max_running) {
  scratch.lease_as_one([&](Arena& leased) { place_buffers(leased, scratch.max_rows()); });
}

void ImageInputs::place_buffers(Arena& arena, size_t max_rows) {
  tower_.place_buffers(arena);
  features_ = arena.take<Bf16>(max_rows * width_);
  if (spec_.bidirectional) whole_image_ = arena.take<Bf16>(spec_.max_tokens * width_);
}

void ImageInputs::add_to_prefill(const Step& step, Pass& pass) {
  encode_images(step);
  pass.images = placed_;
  if (spec_.bidirectional && !placed_.empty()) {
    upload_spans(step);
    pass.spans = spans_;
  }
  const auto has_images = [](const Step::Entry& entry) { return !entry.sequence->request().images.empty(); };
  if (multimodal_rope_ && std::ranges::any_of(step.entries, has_images)) {
    upload_axes(step);
    pass.rope_positions = {offsets_.device(), axes_};
  }
}

void ImageInputs::upload_round(const Step& step, int slot) {
  if (!multimodal_rope_) return;
  std::vector<int32_t> offsets(step.entries.size());
  std::ranges::transform(step.entries, offsets.begin(), [](const Step::Entry& entry) {
    return rope_offset(*entry.sequence, entry.sequence->computed);
  });
  upload_offsets(std::move(offsets), slot);
}

void ImageInputs::encode_images(const Step& step) {
  placed_.clear();
  int first_row = 0;
  for (const Step::Entry& entry : step.entries) {
    const int start = entry.sequence->computed;
    for (const Image& image : entry.sequence->images_within(entry.rows)) {
      const ImageKey key{entry.sequence->request().id, image.digest};
      if (encoded_ != key) tower_.encode(image, whole_image_);
      if (!spec_.bidirectional) encoded_ = key;
      const int first = std::max(image.first, start);
      const int rows = std::min(image.end(), start + entry.rows) - first;
      const int row = first_row + first - start;
      backend_.copy(features_ + row * width_, whole_image_ + (first - image.first) * width_,
                    rows * width_ * sizeof(Bf16));
      placed_.push_back({row, rows, features_ + row * width_});
    }
    first_row += entry.rows;
  }
}

void ImageInputs::upload_spans(const Step& step) const {
  std::vector<KeySpan> spans(step.rows());
  auto placed = placed_.begin();
  for (const Step::Entry& entry : step.entries) {
    for (const Image& image : entry.sequence->images_within(entry.rows)) {
      std::fill_n(spans.begin() + placed->first_row, placed->rows, KeySpan{image.first, image.end() - 1});
      ++placed;
    }
  }
  backend_.copy(spans_, spans.data(), spans.size() * sizeof(KeySpan));
}

// Uploads one list with the `rope_axes` of all chunks' tokens. A sequence's offset is set so that its token i is at
// axes_[offset + i]. The token before each chunk is listed too, for an MTP drafter, which runs one token behind the
// target.
void ImageInputs::upload_axes(const Step& step) {
  std::vector<std::array<int32_t, kRopeAxes>> axes;
  std::vector<int32_t> offsets;
  for (const Step::Entry& entry : step.entries) {
    const int start = entry.sequence->computed;
    offsets.push_back(static_cast<int>(axes.size()) - (start - 1));
    for (int index = start - 1; index < start + entry.rows; ++index) axes.push_back(rope_axes(*entry.sequence, index));
  }
  backend_.copy(axes_, axes.data(), axes.size() * sizeof(axes[0]));
  upload_offsets(std::move(offsets), 0);
}

// Most rounds have the same offsets as the one before, and then upload nothing.
void ImageInputs::upload_offsets(std::vector<int32_t> offsets, int slot) {
  if (offsets == uploaded_offsets_) return;
  std::ranges::copy(offsets, offsets_.host(slot));
  offsets_.upload(slot, 0, offsets.size());
  uploaded_offsets_ = std::move(offsets);
}

}  // namespace ampflash
