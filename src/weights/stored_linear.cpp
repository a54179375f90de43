#include "weights/stored_linear.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"
#include "weights/ggml_types.h"

namespace ampflash {
namespace {

void dequantize_ggml(const TensorView& tensor, const WordBlock& block, uint32_t* destination, int word_stride,
                     int output_stride) {
  constexpr int kSlabWords = GgmlSlab::kInputs / 2;
  std::pair held{-1, -1};
  GgmlSlab slab{};
  fill_words(block, destination, word_stride, output_stride, [&](int output, int word) {
    if (const std::pair wanted{output, word / kSlabWords}; std::exchange(held, wanted) != wanted)
      slab = tensor.ggml->slab(tensor.address(output, 0), wanted.second);
    const int input = word % kSlabWords * 2;
    return bf16_pair(slab.weight(tensor.ggml->format, input), slab.weight(tensor.ggml->format, input + 1));
  });
}

}  // namespace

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
    quantized_ = open_quantized(checkpoint, module_, outputs, inputs);
  } else {
    weights_ = checkpoint.tensor(module_ + ".weight", {outputs, inputs}, Content::kWeights);
  }
}

int StoredLinear::bits() const { return ggml() != nullptr ? weights_.ggml->format.bits : MatrixFormat{codec()}.bits(); }

void StoredLinear::prefetch() const {
  if (quantized_) {
    quantized_->prefetch(*checkpoint_);
  } else {
    checkpoint_->prefetch(weights_);
  }
}

bool StoredLinear::same_floats_as(const StoredLinear& other) const {
  if (is_quantized() || other.is_quantized() || weights_.is_reordered() || other.weights_.is_reordered() ||
      weights_.type != other.weights_.type || outputs_ != other.outputs_ || inputs_ != other.inputs_) {
    return false;
  }
  return checkpoint_->memoized(concat(module_, " equals ", other.module_, " of ", other.checkpoint_->source()), [&] {
    const int64_t bytes = inputs_ * element_bytes(weights_.type);
    for (int row = 0; row < outputs_; ++row) {
      if (std::memcmp(weights_.address(row, 0), other.weights_.address(row, 0), bytes) != 0) return false;
    }
    return true;
  });
}

void StoredLinear::copy_bf16(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const {
  const auto fill = [&](const auto& word_at) { fill_words(block, destination, word_stride, output_stride, word_at); };
  if (quantized_) {
    quantized_->copy_bf16(block, destination, word_stride, output_stride);
  } else if (ggml() != nullptr && !weights_.is_reordered()) {
    dequantize_ggml(weights_, block, destination, word_stride, output_stride);
  } else if (weights_.type == DType::kBf16 && !weights_.is_reordered()) {
    fill([floats = weights_](int output, int word) { return floats.at<uint32_t>(output, word); });
  } else {
    fill([floats = weights_](int output, int word) {
      return bf16_pair(floats.number(output, 2 * word), floats.number(output, 2 * word + 1));
    });
  }
}

}  // namespace ampflash
