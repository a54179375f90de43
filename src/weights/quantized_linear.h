// The quantized values (codes), scales and zero points of one quantized linear module, whichever way its checkpoint
// packs them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/range.h"
#include "weights/checkpoint.h"

namespace ampflash {

// A rectangle of a weight matrix: a range of output channels, and a range of 32-bit words in each. A word holds the
// weights of consecutive input channels, the first in its lowest bits.
struct WordBlock {
  int first_output;
  int outputs;
  int first_word;
  int words;
};

// For each o < block.outputs and w < block.words, sets destination[w * word_stride + o * output_stride] to
// word_at(block.first_output + o, block.first_word + w).
template <typename WordAt>
void fill_words(WordBlock block, uint32_t* destination, int word_stride, int output_stride, const WordAt& word_at) {
  for (int output = 0; output < block.outputs; ++output) {
    for (int word = 0; word < block.words; ++word) {
      destination[word * word_stride + output * output_stride] =
          word_at(block.first_output + output, block.first_word + word);
    }
  }
}

inline uint32_t bf16_pair(float low, float high) { return to_bf16(low).bits | uint32_t{to_bf16(high).bits} << 16; }

// A quantized linear module, in which weight = scale * level. For integer types, level = stored value - zero point,
// both unsigned. For FP8, level = fp8_level(stored value).
class QuantizedLinear {
 public:
  virtual ~QuantizedLinear() = default;

  [[nodiscard]] Codec codec() const { return codec_; }
  [[nodiscard]] bool has_zeros() const { return zeros_.data != nullptr; }
  [[nodiscard]] bool has_bf16_scales() const { return scales_.type == DType::kBf16; }

  [[nodiscard]] int group_of(int input) const { return groups_.empty() ? input / group_size_ : groups_[input]; }
  // Whether the inputs from `first_input` on can be cut into consecutive runs of `size`, each of which lies within one
  // quantization group.
  [[nodiscard]] bool has_runs_of(int size, int first_input) const {
    return groups_.empty() && (group_size_ >= inputs_ || (group_size_ % size == 0 && first_input % size == 0));
  }

  [[nodiscard]] virtual uint32_t zero(int output, int group) const = 0;
  [[nodiscard]] virtual float scale(int output, int group) const = 0;

  // These two copy a rectangle of weights: copy_words keeps them quantized, and copy_bf16 dequantizes them. The strides
  // count 32-bit words of `destination`.
  virtual void copy_words(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const = 0;
  virtual void copy_bf16(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const = 0;
  // Copies the quantized weights of one input channel, one for each of `outputs`, to `codes`. `codec` is the type to
  // write: the module's own, or an 8-bit type to which int4 weights are widened.
  virtual void copy_codes(Range outputs, int input, Codec codec, uint32_t* codes) const = 0;

  void prefetch(const Checkpoint& checkpoint) const {
    checkpoint.prefetch(codes_);
    checkpoint.prefetch(scales_);
  }

 protected:
  int inputs_ = 0;
  Codec codec_ = Codec::kInt4;
  int group_size_ = 0;
  TensorView codes_;
  TensorView scales_;
  TensorView zeros_;             // no data if the quantization is symmetric
  std::vector<int32_t> groups_;  // each input's group under act-order; empty if groups are consecutive inputs
};

// Throws, naming the tensor at fault, unless the module is complete and stored in a supported way.
std::unique_ptr<QuantizedLinear> open_quantized(const Checkpoint& checkpoint, const std::string& module, int outputs,
                                                int inputs);

}  // namespace ampflash
