// One linear module as a checkpoint stores it, quantized or not.
#pragma once

#include <memory>
#include <string>

#include "weights/quantized_linear.h"

namespace ampflash {

class StoredLinear {
 public:
  // Throws, naming the tensor at fault, unless the module is complete and stored in a supported way.
  StoredLinear(const Checkpoint& checkpoint, std::string module, int outputs, int inputs);

  [[nodiscard]] const std::string& module() const { return module_; }
  [[nodiscard]] const Checkpoint& checkpoint() const { return *checkpoint_; }
  [[nodiscard]] int outputs() const { return outputs_; }
  [[nodiscard]] int inputs() const { return inputs_; }
  [[nodiscard]] Codec codec() const {
    return quantized_ ? quantized_->codec() : ggml() != nullptr ? Codec::kGgml : Codec::kBf16;
  }
  [[nodiscard]] int bits() const;
  [[nodiscard]] bool is_int4() const { return bits() == 4; }
  [[nodiscard]] bool is_quantized() const { return codec() != Codec::kBf16; }
  // Null unless the weights are in one of ggml's block types.
  [[nodiscard]] const TensorView* ggml() const { return weights_.ggml != nullptr ? &weights_ : nullptr; }
  // Null unless the module is quantized with its scales in separate tensors, as in safetensors checkpoints. So it is
  // null for ggml's types, although is_quantized() is true for them.
  [[nodiscard]] const QuantizedLinear* quantized() const { return quantized_.get(); }

  void prefetch() const;
  // Whether both modules are unquantized and byte for byte equal, so that one copy on the device can serve both.
  [[nodiscard]] bool same_floats_as(const StoredLinear& other) const;

  // Copies a rectangle of weights as bf16, dequantizing if needed. The strides count 32-bit words of `destination`.
  void copy_bf16(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const;

 private:
  const Checkpoint* checkpoint_;
  std::string module_;
  int outputs_;
  int inputs_;
  std::shared_ptr<const QuantizedLinear> quantized_;
  TensorView weights_;  // floats or ggml blocks; unused if `quantized_` is set
};

}  // namespace ampflash
