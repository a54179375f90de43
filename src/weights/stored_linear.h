// One linear module as a checkpoint stores it, quantized or not.
#pragma once

#include <optional>
#include <string>

#include "weights/quantized_linear.h"

namespace ampflash {

class StoredLinear {
 public:
  // Throws, naming the tensor, unless the module is stored whole and in a supported way.
  StoredLinear(const Checkpoint& checkpoint, std::string module, int outputs, int inputs);

  [[nodiscard]] const std::string& module() const { return module_; }
  [[nodiscard]] const Checkpoint& checkpoint() const { return *checkpoint_; }
  [[nodiscard]] int outputs() const { return outputs_; }
  [[nodiscard]] int inputs() const { return inputs_; }
  [[nodiscard]] Codec codec() const { return quantized_ ? quantized_->codec() : Codec::kBf16; }
  [[nodiscard]] bool is_int4() const { return codec() == Codec::kInt4; }
  [[nodiscard]] bool is_quantized() const { return quantized_.has_value(); }
  // Null for floating point.
  [[nodiscard]] const QuantizedLinear* quantized() const { return quantized_ ? &*quantized_ : nullptr; }

  void prefetch() const;
  [[nodiscard]] bool same_floats_as(const StoredLinear& other) const;

  // A word is two weights, rounded to bf16.
  void copy_bf16(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const;

 private:
  [[nodiscard]] float weight(int output, int input) const;

  const Checkpoint* checkpoint_;
  std::string module_;
  int outputs_;
  int inputs_;
  std::optional<QuantizedLinear> quantized_;
  TensorView floats_;
};

}  // namespace ampflash
