#include "weights/stored_linear.h"

#include <algorithm>

#include "core/errors.h"

namespace ampflash {

StoredLinear::StoredLinear(const Checkpoint& checkpoint, std::string module, int outputs, int inputs)
    : checkpoint_(&checkpoint), module_(std::move(module)), outputs_(outputs), inputs_(inputs) {
  if (checkpoint.has(module_ + ".bias")) {
    const TensorView bias = checkpoint.tensor(module_ + ".bias", {outputs}, Content::kWeights);
    for (int output = 0; output < outputs; ++output) {
      if (bias.number(0, output) == 0) continue;  // some quantizers write a bias of zeros
      throw Error(concat(checkpoint.source(), ": ", module_, " has a bias; only models without biases are supported"));
    }
  }
  if (checkpoint.is_quantized(module_)) {
    quantized_.emplace(checkpoint, module_, outputs, inputs);
  } else {
    floats_ = checkpoint.tensor(module_ + ".weight", {outputs, inputs}, Content::kWeights);
  }
}

void StoredLinear::prefetch() const {
  if (quantized_) {
    quantized_->prefetch(*checkpoint_);
  } else {
    checkpoint_->prefetch(floats_);
  }
}

bool StoredLinear::same_floats_as(const StoredLinear& other) const {
  if (quantized_ || other.quantized_ || floats_.type != other.floats_.type || outputs_ != other.outputs_ ||
      inputs_ != other.inputs_) {
    return false;
  }
  return checkpoint_->settled(concat(module_, " equals ", other.module_, " of ", other.checkpoint_->source()), [&] {
    for (int row = 0; row < outputs_; ++row) {
      if (!std::equal(floats_.address(row, 0), floats_.address(row, inputs_), other.floats_.address(row, 0))) {
        return false;
      }
    }
    return true;
  });
}

float StoredLinear::weight(int output, int input) const {
  if (!quantized_) return floats_.number(output, input);
  return quantized_->scale(output, quantized_->group_of(input)) * quantized_->level(output, input);
}

void StoredLinear::copy_bf16(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const {
  const TensorView floats = floats_;
  const auto [first_output, outputs, first_word, words] = block;
  const bool as_stored = !quantized_ && floats.type == DType::kBf16;
  const auto converted = [&](int output, int word) {
    return to_bf16(weight(output, 2 * word)).bits | uint32_t{to_bf16(weight(output, 2 * word + 1)).bits} << 16;
  };
  for (int output = 0; output < outputs; ++output) {
    for (int word = 0; word < words; ++word) {
      destination[word * word_stride + output * output_stride] =
          as_stored ? floats.at<uint32_t>(first_output + output, first_word + word)
                    : converted(first_output + output, first_word + word);
    }
  }
}

}  // namespace ampflash
