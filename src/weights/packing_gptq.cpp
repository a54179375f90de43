// Reads GPTQ and AutoRound checkpoints. For N outputs, K inputs, G groups and C weights in a 32-bit word:
//   qweight [K/C, N]    scales [G, N]    qzeros [G, N/C]    g_idx [K]
#include "weights/packing.h"

namespace ampflash {
namespace {

class GptqLinear final : public PackedLinear<GptqLinear> {
 public:
  GptqLinear(const QuantizedModule& module, bool zeros_minus_one) : PackedLinear(module) {
    group_size_ = module.group_size(".scales", 0);
    // If the inputs are not a multiple of the group size, AutoRound's model-free mode pads `qweight` to a whole last
    // group. So that shape is accepted too, and the padding is ignored.
    const int padded = round_up(module.inputs, group_size_);
    codec_ = module.scheme.codec;
    const bool is_padded = module.shape_of(".qweight") == std::vector<int64_t>{words_for(padded), module.outputs};
    if (!is_padded) codec_ = module.integer_codec(".qweight", {ceil_div(module.inputs, 4), module.outputs});
    codes_ =
        module.tensor(".qweight", {words_for(is_padded ? padded : module.inputs), module.outputs}, Content::kCodes);
    const int groups = ceil_div(module.inputs, group_size_);
    scales_ = module.tensor(".scales", {groups, module.outputs}, Content::kScales);
    const uint32_t ones = bits() == 4 ? 0x11111111U : 0x01010101U;
    zero_offsets_ = zeros_minus_one ? ones : 0;
    const auto symmetric_byte = static_cast<uint8_t>((ones << (bits() - 1)) - zero_offsets_);
    zeros_ = module.zeros(".qzeros", {groups, words_for(module.outputs)}, Content::kCodes, symmetric_byte);
    groups_ = module.act_order_groups(".g_idx", group_size_);
  }

  [[nodiscard]] uint32_t word(int output, int index) const { return codes_.at<uint32_t>(index, output); }
  [[nodiscard]] float scale(int output, int group) const override { return scales_.number(group, output); }

  // GPTQ's v1 format stores each zero point minus one. The GPTQModel quantizer does that with one subtraction on the
  // whole packed word, so a zero point of 0 borrows from its neighbour. Adding `zero_offsets_` to the whole word,
  // before extracting a zero point, reverses that exactly.
  [[nodiscard]] uint32_t stored_zero(int output, int group) const {
    return field(zeros_.at<uint32_t>(group, output * bits() / 32) + zero_offsets_, output);
  }

  // In qweight, word i of all output channels forms one contiguous row, so copying by rows reads the file in order.
  void copy_words(const WordBlock& block, uint32_t* destination, int word_stride, int output_stride) const override {
    for (int row = 0; row < block.words; ++row) {
      PackedLinear::copy_words({block.first_output, block.outputs, block.first_word + row, 1},
                               destination + row * word_stride, 0, output_stride);
    }
  }

 private:
  uint32_t zero_offsets_;
};

}  // namespace

std::unique_ptr<QuantizedLinear> open_gptq(const QuantizedModule& module, bool zeros_minus_one) {
  return std::make_unique<GptqLinear>(module, zeros_minus_one);
}

}  // namespace ampflash
