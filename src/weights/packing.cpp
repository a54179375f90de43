#include "weights/packing.h"

#include <bit>

#include "core/errors.h"

namespace ampflash {

std::unique_ptr<QuantizedLinear> open_quantized(const Checkpoint& checkpoint, const std::string& module, int outputs,
                                                int inputs) {
  const std::optional<Quantization>& config = checkpoint.quantization();
  if (!config) {
    throw Error(concat(checkpoint.source(), ": ", module,
                       " is quantized, but config.json has no quantization_config; use the config that came with it"));
  }
  const QuantizedModule stored{checkpoint, module, outputs, inputs, config->scheme_of(module).value_or(config->scheme)};
  switch (config->packing) {
    case Packing::kGptq:
      return open_gptq(stored, /*zeros_minus_one=*/true);
    case Packing::kGptqV2:
      return open_gptq(stored, /*zeros_minus_one=*/false);
    case Packing::kAwq:
      return open_awq(stored);
    case Packing::kCompressedTensors:
      return open_compressed_tensors(stored);
  }
  throw std::logic_error("invalid packing");
}

// Tells int4 from int8 by the packed weights' shape. That is more reliable than the quantization config, whose
// per-module overrides may name modules in a way that we do not recognise.
Codec QuantizedModule::integer_codec(const char* suffix, const std::vector<int64_t>& int8_shape) const {
  const auto stored = shape_of(suffix);
  return (stored ? stored == int8_shape : scheme.codec == Codec::kInt8) ? Codec::kInt8 : Codec::kInt4;
}

// A module's group size may differ from the config's, so infer it from the shape of the scales. If that gives no power
// of two that divides `inputs`, use the config's. The caller then checks the scales' shape against the result.
int QuantizedModule::group_size(const char* scales_suffix, int group_axis) const {
  const auto shape = shape_of(scales_suffix);
  const int groups = shape && shape->size() == 2 ? static_cast<int>((*shape)[group_axis]) : 0;
  const int configured = scheme.group_size > 0 ? scheme.group_size : inputs;
  const bool has_own = groups > 0 && groups != ceil_div(inputs, configured) && inputs % groups == 0 &&
                       std::has_single_bit(static_cast<unsigned>(inputs / groups));
  return has_own ? inputs / groups : configured;
}

// Quantizers write zero points even for symmetric weights, where all are the same. Dropping those saves device memory
// and bandwidth.
TensorView QuantizedModule::zeros(const char* suffix, const std::vector<int64_t>& shape, Content content,
                                  uint8_t symmetric_byte) const {
  if (scheme.symmetric && !shape_of(suffix)) return {};
  const TensorView stored = tensor(suffix, shape, content);
  const bool is_symmetric = checkpoint.memoized(name + suffix + " is symmetric", [&] {
    const std::vector<uint8_t> symmetric_row(stored.columns * element_bytes(stored.type), symmetric_byte);
    for (int64_t row = 0; row < stored.rows; ++row) {
      if (std::memcmp(stored.address(row, 0), symmetric_row.data(), symmetric_row.size()) != 0) return false;
    }
    return true;
  });
  return is_symmetric ? TensorView{} : stored;
}

// Returns a copy rather than a view of the mapped file, so that the indices, once checked, stay in range even if the
// file is overwritten during the load.
std::vector<int32_t> QuantizedModule::act_order_groups(const char* suffix, int group_size) const {
  if (!scheme.act_order && !shape_of(suffix)) return {};
  const TensorView stored = tensor(suffix, {inputs}, Content::kGroups);
  const int count = ceil_div(inputs, group_size);
  std::vector<int32_t> groups(inputs);
  bool consecutive = true;
  for (int input = 0; input < inputs; ++input) {
    const int32_t group = groups[input] = stored.at<int32_t>(0, input);
    if (group < 0 || group >= count) {
      throw Error(concat(checkpoint.source(), ": ", name, suffix, " names the group ", group,
                         ", but there are scales for ", count, "; download the checkpoint again, or use another"));
    }
    consecutive &= group == input / group_size;
  }
  if (consecutive) groups.clear();
  return groups;
}

}  // namespace ampflash
