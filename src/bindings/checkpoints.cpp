#include "bindings/specs.h"

namespace ampflash::bindings {
namespace {

void read_scheme(Fields& fields, Scheme& scheme) {
  fields.read("codec", scheme.codec, {{"int4", Codec::kInt4}, {"int8", Codec::kInt8}, {"fp8", Codec::kFp8}});
  fields.read("group_size", scheme.group_size);
  fields.read("symmetric", scheme.symmetric);
  fields.read("act_order", scheme.act_order);
  fields.read("block_outputs", scheme.block_outputs);
}

void read_quantization(Fields& fields, Quantization& quantization) {
  fields.read("packing", quantization.packing,
              {{"gptq", Packing::kGptq},
               {"gptq_v2", Packing::kGptqV2},
               {"awq", Packing::kAwq},
               {"compressed_tensors", Packing::kCompressedTensors}});
  fields.read("scheme", quantization.scheme, read_scheme);
  for (const nb::handle pair : fields.take("exceptions"))
    Fields::convert(pair[1], quantization.exceptions[nb::cast<std::string>(pair[0])], read_scheme);
}

void read_tensor(Fields& fields, StoredTensor& tensor) {
  fields.read("name", tensor.name);
  fields.read("path", tensor.path);
  fields.read("offset", tensor.offset);
  fields.read("dtype", tensor.dtype);
  fields.read("shape", tensor.shape);
  fields.read("modified_ns", tensor.modified_ns);
  fields.read("row_order", tensor.row_order);
  fields.read("column_order", tensor.column_order);
}

}  // namespace

void read_checkpoint(Fields& fields, CheckpointSpec& spec) {
  fields.read("source", spec.source);
  fields.read("tensors", spec.tensors, read_tensor);
  fields.read("quantization", spec.quantization, read_quantization);
}

}  // namespace ampflash::bindings
