// The arguments that a model's parts (layers, attention, MLPs) take to load their weights and reserve their buffers.
#pragma once

#include <string>

#include "models/scratch.h"
#include "models/sharding.h"
#include "weights/loader.h"

namespace ampflash {

// What one rank needs to load its shard of a checkpoint.
struct ModelSource {
  Loader& loader;
  const Checkpoint& checkpoint;
  Shard shard;
  Scratch& scratch;

  // Loads the whole matrix on every rank. For a small matrix, repeating the matmul is faster than an all-reduce.
  [[nodiscard]] Matrix replicated(const StoredLinear& stored, Codec float_codec = Codec::kBf16) const {
    return loader.matrix({{{stored, {0, stored.outputs()}}}, Join::kStacked, {0, stored.inputs()}, float_codec});
  }
  // Loads a row-parallel matrix: each rank gets a slice of the input channels, so the matmul needs an all-reduce.
  [[nodiscard]] Matrix row_parallel(const StoredLinear& stored, Codec float_codec) const {
    const MatrixPart all{stored, {0, stored.outputs()}};
    return loader.matrix({{all}, Join::kStacked, share_of(stored.inputs(), shard), float_codec});
  }
};

// A ModelSource for decoder layer `index`. `module` arguments are names without the layer's prefix.
struct LayerSource : ModelSource {
  const DecoderSpec& decoder;
  int index;

  [[nodiscard]] const TensorNames& names() const { return decoder.traits().names; }
  [[nodiscard]] std::string path(const std::string& module) const {
    return concat(decoder.prefix, names().layers, ".", index, ".", module);
  }
  [[nodiscard]] StoredLinear linear(const std::string& module, int outputs, int inputs) const {
    return {checkpoint, path(module), outputs, inputs};
  }
  // Loads an RMSNorm's weights. Returns null if `module` is null, which means that the model has no such norm.
  [[nodiscard]] const float* norm(const char* module, int size) const {
    return module == nullptr ? nullptr : loader.gains(checkpoint, path(module) + ".weight", size, decoder.norm_offset);
  }
};

}  // namespace ampflash
