// Reads compressed-tensors and FP8 checkpoints. For N outputs, K inputs, G groups and C weights in a 32-bit word:
//   packed     weight_packed [N, K/C], unsigned     weight_scale [N, G]        weight_zero_point [N/C, G]
//   unpacked   weight [N, K], signed int8 or FP8    weight_scale [blocks, G]   weight_zero_point [N, G], signed
// A block is a run of outputs that share a scale. A whole matrix may also have one scalar scale.
#include "weights/packing.h"

namespace ampflash {
namespace {

class CompressedLinear final : public PackedLinear<CompressedLinear> {
 public:
  explicit CompressedLinear(const QuantizedModule& module) : PackedLinear(module) {
    open_codes(module);
    open_scales(module);
    const int groups = ceil_div(module.inputs, group_size_);
    if (codes_.type == DType::kInt8) {
      zeros_ = module.zeros(".weight_zero_point", {module.outputs, groups}, Content::kByteCodes, 0);
    } else if (codes_.type == DType::kInt32) {
      zeros_ = module.zeros(".weight_zero_point", {words_for(module.outputs), groups}, Content::kCodes,
                            bits() == 4 ? 0x88 : 0x80);
    }
    groups_ = module.act_order_groups(".weight_g_idx", group_size_);
  }

  // Callers expect unsigned values. Unpacked int8 weights are signed, so add 128 to each by flipping its sign bit.
  [[nodiscard]] uint32_t word(int output, int index) const {
    return codes_.at<uint32_t>(output, index) ^ (codes_.type == DType::kInt8 ? 0x80808080U : 0);
  }

  [[nodiscard]] uint32_t stored_zero(int output, int group) const {
    if (codes_.type == DType::kInt8) return zeros_.at<uint8_t>(output, group) ^ 0x80U;
    return field(zeros_.at<uint32_t>(output * bits() / 32, group), output);
  }

  [[nodiscard]] float scale(int output, int group) const override {
    return scales_.number(output / block_outputs_, group) * (codec_ == Codec::kFp8 ? kFp8Divisor : 1);
  }

 private:
  void open_codes(const QuantizedModule& module) {
    if (!module.shape_of(".weight_packed") && (module.shape_of(".weight") || module.scheme.codec == Codec::kFp8)) {
      codes_ = module.tensor(".weight", {module.outputs, module.inputs}, Content::kByteCodes);
      codec_ = codes_.type == DType::kFp8 ? Codec::kFp8 : Codec::kInt8;
    } else {
      codec_ = module.integer_codec(".weight_packed", {module.outputs, ceil_div(module.inputs, 4)});
      codes_ = module.tensor(".weight_packed", {module.outputs, words_for(module.inputs)}, Content::kCodes);
    }
  }

  void open_scales(const QuantizedModule& module) {
    // Despite its name, block-wise FP8's weight_scale_inv is a multiplier, just like weight_scale.
    const char* suffix = module.shape_of(".weight_scale_inv") ? ".weight_scale_inv" : ".weight_scale";
    const auto shape = module.shape_of(suffix);
    if (shape && (shape->empty() || shape == std::vector<int64_t>{1})) {
      group_size_ = module.inputs;
      block_outputs_ = module.outputs;
      scales_ = module.tensor(suffix, *shape, Content::kScales);
      return;
    }
    group_size_ = module.group_size(suffix, 1);
    if (shape && shape->size() == 2 && shape->front() != module.outputs) {
      block_outputs_ = shape->front() == 1 ? module.outputs : module.scheme.block_outputs;
    }
    scales_ = module.tensor(suffix, {ceil_div(module.outputs, block_outputs_), ceil_div(module.inputs, group_size_)},
                            Content::kScales);
  }

  int block_outputs_ = 1;
};

}  // namespace

std::unique_ptr<QuantizedLinear> open_compressed_tensors(const QuantizedModule& module) {
  return std::make_unique<CompressedLinear>(module);
}

}  // namespace ampflash
