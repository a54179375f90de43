#include "bindings/checkpoints.h"

namespace ampflash::bindings {

CheckpointSpec read_checkpoint(nb::handle object) {
  CheckpointSpec spec;
  read(object, "source", spec.source);
  if (const nb::object tensors = object.attr("tensors"); !tensors.is_none()) {
    std::vector<StoredTensor>& all = spec.tensors.emplace();
    for (const nb::handle stored : tensors) {
      StoredTensor& tensor = all.emplace_back();
      read(stored, "name", tensor.name);
      read(stored, "path", tensor.path);
      read(stored, "offset", tensor.offset);
      read(stored, "dtype", tensor.dtype);
      read(stored, "shape", tensor.shape);
    }
  }
  if (const nb::object stored = object.attr("quantization"); !stored.is_none()) {
    Quantization& quantization = spec.quantization.emplace();
    quantization.packing = read_choice<Packing>(stored, "packing",
                                                {{"gptq", Packing::kGptq},
                                                 {"gptq_v2", Packing::kGptqV2},
                                                 {"awq", Packing::kAwq},
                                                 {"compressed_tensors", Packing::kCompressedTensors}});
    read(stored, "group_size", quantization.group_size);
    read(stored, "symmetric", quantization.symmetric);
  }
  return spec;
}

}  // namespace ampflash::bindings
