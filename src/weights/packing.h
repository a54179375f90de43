// Helpers shared by the packing_*.cpp files, each of which reads one quantized checkpoint format (GPTQ, AWQ and so on).
#pragma once

#include <stdexcept>

#include "weights/quantized_linear.h"

namespace ampflash {

// A quantized linear module in a checkpoint. Its tensors are named `name` plus a suffix, such as ".qweight".
struct QuantizedModule {
  const Checkpoint& checkpoint;
  std::string name;
  int outputs;
  int inputs;
  Scheme scheme;

  [[nodiscard]] auto shape_of(const char* suffix) const { return checkpoint.shape_of(name + suffix); }
  [[nodiscard]] TensorView tensor(const char* suffix, const std::vector<int64_t>& shape, Content content) const {
    return checkpoint.tensor(name + suffix, shape, content);
  }
  // Int8 if the tensor of packed weights has the shape `int8_shape`, else int4.
  [[nodiscard]] Codec integer_codec(const char* suffix, const std::vector<int64_t>& int8_shape) const;
  // Infers the quantization group size from the scales tensor, which has one entry per group along `group_axis`.
  [[nodiscard]] int group_size(const char* scales_suffix, int group_axis) const;
  // The zero points, or an empty view if the weights are symmetric. They count as symmetric if there are no zero
  // points, or if every byte of the zero points equals `symmetric_byte`.
  [[nodiscard]] TensorView zeros(const char* suffix, const std::vector<int64_t>& shape, Content content,
                                 uint8_t symmetric_byte) const;
  // Each input's quantization group, from act-order's g_idx tensor. Empty if every input i is in group i / group_size.
  [[nodiscard]] std::vector<int32_t> act_order_groups(const char* suffix, int group_size) const;
};

std::unique_ptr<QuantizedLinear> open_gptq(const QuantizedModule& module, bool zeros_minus_one);
std::unique_ptr<QuantizedLinear> open_awq(const QuantizedModule& module);
std::unique_ptr<QuantizedLinear> open_compressed_tensors(const QuantizedModule& module);

// The base class (CRTP) of each checkpoint format's reader, so that reading a weight needs no virtual call. `Self` sets
// QuantizedLinear's members in its constructor, and defines:
//   word(output, index)          the index-th 32-bit word of an output channel's packed weights
//   stored_zero(output, group)   the zero point; called only if has_zeros()
//   scale(output, group)
// `Self` may also define code(output, input), which reads one weight, and override copy_words, if that is faster.
template <typename Self>
class PackedLinear : public QuantizedLinear {
 public:
  [[nodiscard]] uint32_t code(int output, int input) const {
    return field(self().word(output, input * bits() / 32), input);
  }

  [[nodiscard]] uint32_t zero(int output, int group) const final {
    return has_zeros() ? self().stored_zero(output, group) : 1U << (bits() - 1);
  }

  void copy_words(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const override {
    fill_words(block, destination, word_stride, output_stride,
               [&](int output, int word) { return self().word(output, word); });
  }

  void copy_bf16(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const final {
    const auto weight = [&](int output, int input) {
      return self().scale(output, group_of(input)) * level(output, input);
    };
    fill_words(block, destination, word_stride, output_stride,
               [&](int output, int word) { return bf16_pair(weight(output, 2 * word), weight(output, 2 * word + 1)); });
  }

  void copy_codes(Range outputs, int input, Codec codec, uint32_t* codes) const final {
    for (int i = 0; i < outputs.count; ++i) {
      const int output = outputs.first + i;
      codes[i] = codec == codec_ ? self().code(output, input) : widened_code(level(output, input), codec);
    }
  }

 protected:
  [[nodiscard]] int bits() const { return MatrixFormat{codec_}.bits(); }
  [[nodiscard]] int words_for(int codes) const { return ceil_div(codes * bits(), 32); }
  // Extracts a packed 4- or 8-bit value from `word`. `index` is taken modulo the number of values in a word.
  [[nodiscard]] uint32_t field(uint32_t word, unsigned index) const {
    return word >> (index * bits() % 32) & ((1U << bits()) - 1);
  }

 private:
  friend Self;
  explicit PackedLinear(const QuantizedModule& module) { inputs_ = module.inputs; }

  [[nodiscard]] const Self& self() const { return static_cast<const Self&>(*this); }

  [[nodiscard]] float level(int output, int input) const {
    const uint32_t code = self().code(output, input);
    switch (codec_) {
      case Codec::kInt4:
      case Codec::kInt8:
        return static_cast<float>(code) - static_cast<float>(zero(output, group_of(input)));
      case Codec::kFp8:
        return fp8_level(code);
      case Codec::kBf16:
      case Codec::kGgml:
        break;
    }
    throw std::logic_error("this codec is not packed with separate scales");
  }

  // Encodes an int4 weight exactly as int8 or FP8. `level` is the weight's stored value minus its zero point.
  static uint32_t widened_code(float level, Codec codec) {
    switch (codec) {
      case Codec::kInt8:
        return static_cast<uint32_t>(level + 128);
      case Codec::kFp8: {
        const uint32_t half = to_fp16(level / kFp8Divisor).bits;
        return (half >> 8 & 0x80U) | (half >> 7 & 0x7fU);
      }
      case Codec::kInt4:
      case Codec::kBf16:
      case Codec::kGgml:
        break;
    }
    throw std::logic_error("int4 codes widen only to 8 bits");
  }
};

}  // namespace ampflash
