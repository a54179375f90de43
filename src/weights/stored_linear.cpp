// The int4 packings, for N outputs, K inputs and G groups:
//
//                       codes                      scales    zeros
//   GPTQ                [K/8, N]                   [G, N]    [G, N/8], minus one in version 1
//   AWQ                 [K, N/8], interleaved      [G, N]    [G, N/8], interleaved
//   compressed-tensors  [N, K/8]                   [N, G]    [N/8, G], absent when symmetric
#include "weights/stored_linear.h"

#include <algorithm>
#include <bit>

#include "core/errors.h"
#include "kernels/matrix.h"

namespace ampflash {
namespace {

uint32_t nibble(uint32_t word, int index) { return word >> (4 * index) & 15U; }

// AWQ's words hold outputs 0, 2, 4, 6, 1, 3, 5, 7.
uint32_t awq_nibble(uint32_t word, int output) { return nibble(word, output % 8 / 2 + output % 2 * 4); }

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
  const std::optional<Quantization>& quantization = checkpoint.quantization();
  if (!checkpoint.is_packed(module_)) {
    values_ = checkpoint.tensor(module_ + ".weight", {outputs, inputs}, Content::kWeights);
  } else if (quantization) {
    open_int4(*quantization);
  } else {
    throw Error(concat(checkpoint.source(), ": ", module_,
                       " is quantized, but config.json has no quantization_config; use the config that came with it"));
  }
}

void StoredLinear::open_int4(const Quantization& quantization) {
  packing_ = quantization.packing;
  const bool by_output = packing_ == Packing::kCompressedTensors;
  const std::string codes = module_ + (by_output ? ".weight_packed" : ".qweight");
  const std::string scales = module_ + (by_output ? ".weight_scale" : ".scales");
  const std::string zeros = module_ + (by_output ? ".weight_zero_point" : ".qzeros");
  const auto oriented = [&](int64_t along_inputs, int64_t along_outputs) {
    return by_output ? std::vector{along_outputs, along_inputs} : std::vector{along_inputs, along_outputs};
  };
  const int output_words = ceil_div(outputs_, 8);
  values_ = checkpoint_->tensor(
      codes, packing_ == Packing::kAwq ? oriented(inputs_, output_words) : oriented(ceil_div(inputs_, 8), outputs_),
      Content::kCodes);
  group_size_ = find_group_size(scales, quantization.group_size);
  const int groups = ceil_div(inputs_, group_size_);
  scales_ = checkpoint_->tensor(scales, oriented(groups, outputs_), Content::kScales);
  refuse_act_order();
  // A config may hold exceptions for single modules, so the stored zeros outrank it.
  if (checkpoint_->has(zeros) || !quantization.symmetric) {
    zeros_ = checkpoint_->tensor(zeros, oriented(groups, output_words), Content::kCodes);
    if (all_zeros_are_symmetric()) zeros_.reset();
  }
}

int StoredLinear::find_group_size(const std::string& scales_name, int configured) const {
  const int whole_row = static_cast<int>(std::bit_ceil(static_cast<unsigned>(inputs_)));
  if (configured <= 0) configured = whole_row;
  const auto shape = checkpoint_->shape_of(scales_name);
  if (!shape || shape->size() != 2) return configured;
  const auto groups = static_cast<int>((*shape)[packing_ == Packing::kCompressedTensors ? 1 : 0]);
  if (groups == 1 && configured >= inputs_) return whole_row;
  // Otherwise a module may have a size of its own. Only an exact and usual one is believed.
  const bool has_own = groups > 0 && groups != ceil_div(inputs_, configured) && inputs_ % groups == 0 &&
                       std::has_single_bit(static_cast<unsigned>(inputs_ / groups));
  return has_own ? inputs_ / groups : configured;
}

void StoredLinear::refuse_act_order() const {
  for (const std::string& name : {module_ + ".g_idx", module_ + ".weight_g_idx"}) {
    if (!checkpoint_->has(name)) continue;
    const TensorView groups = checkpoint_->tensor(name, {inputs_}, Content::kCodes);
    for (int input = 0; input < inputs_; ++input) {
      if (groups.at<int32_t>(0, input) == input / group_size_) continue;
      throw Error(concat(checkpoint_->source(), ": ", name,
                         " reorders the inputs (act-order), which is not supported; use a checkpoint without it"));
    }
  }
}

bool StoredLinear::all_zeros_are_symmetric() const {
  const uint32_t symmetric = (kSymmetricInt4Zero - (packing_ == Packing::kGptq ? 1 : 0)) * 0x11111111U;
  for (int64_t row = 0; zeros_ && row < zeros_->rows; ++row) {
    for (int64_t column = 0; column < zeros_->columns; ++column) {
      if (zeros_->at<uint32_t>(row, column) != symmetric) return false;
    }
  }
  return true;
}

void StoredLinear::prefetch() const {
  checkpoint_->prefetch(values_);
  if (is_int4()) checkpoint_->prefetch(scales_);
}

bool StoredLinear::same_floats_as(const StoredLinear& other) const {
  if (is_int4() || other.is_int4() || values_.type != other.values_.type || outputs_ != other.outputs_ ||
      inputs_ != other.inputs_) {
    return false;
  }
  for (int row = 0; row < outputs_; ++row) {
    if (!std::equal(values_.address(row, 0), values_.address(row, inputs_), other.values_.address(row, 0)))
      return false;
  }
  return true;
}

uint32_t StoredLinear::converted_word(int output, int word) const {
  if (!is_int4()) {
    return to_bf16(values_.number(output, 2L * word)).bits |
           uint32_t{to_bf16(values_.number(output, 2L * word + 1)).bits} << 16;
  }
  uint32_t codes = 0;
  for (int input = 0; input < 8; ++input) {
    codes |= awq_nibble(values_.at<uint32_t>(8L * word + input, output / 8), output) << (4 * input);
  }
  return codes;
}

void StoredLinear::copy_words(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const {
  const TensorView values = values_;
  const auto [first_output, outputs, first_word, words] = block;
  // Each loop nest reads the file in its own order.
  if (packing_ == Packing::kGptq || packing_ == Packing::kGptqV2) {
    for (int word = 0; word < words; ++word) {
      for (int output = 0; output < outputs; ++output) {
        destination[word * word_stride + output * output_stride] =
            values.at<uint32_t>(first_word + word, first_output + output);
      }
    }
    return;
  }
  const bool as_stored = packing_ == Packing::kCompressedTensors || values.type == DType::kBf16;
  for (int output = 0; output < outputs; ++output) {
    for (int word = 0; word < words; ++word) {
      destination[word * word_stride + output * output_stride] =
          as_stored ? values.at<uint32_t>(first_output + output, first_word + word)
                    : converted_word(first_output + output, first_word + word);
    }
  }
}

float StoredLinear::scale(int output, int input) const {
  const int group = input / group_size_;
  return packing_ == Packing::kCompressedTensors ? scales_.number(output, group) : scales_.number(group, output);
}

uint32_t StoredLinear::zero(int output, int input) const {
  if (!zeros_) return kSymmetricInt4Zero;
  const int group = input / group_size_;
  if (packing_ == Packing::kCompressedTensors) return nibble(zeros_->at<uint32_t>(output / 8, group), output % 8);
  const auto word = zeros_->at<uint32_t>(group, output / 8);
  if (packing_ == Packing::kAwq) return awq_nibble(word, output);
  return (nibble(word, output % 8) + (packing_ == Packing::kGptq ? 1 : 0)) & 15U;
}

}  // namespace ampflash
