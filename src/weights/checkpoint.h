// A model's tensors by name, from memory-mapped safetensors or GGUF files or, for --load-format dummy, with random
// values.
#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/no_copy.h"
#include "kernels/matrix.h"

namespace ampflash {

enum class Packing : uint8_t { kGptq, kGptqV2, kAwq, kCompressedTensors };

struct Scheme {
  Codec codec = Codec::kInt4;
  int group_size = -1;  // how many input channels share a scale; -1 means all
  bool symmetric = true;
  bool act_order = false;
  int block_outputs = 1;  // how many output channels share a scale
};

// The checkpoint's quantization config. For random weights, it determines the tensors' shapes. For weights in files,
// the tensors' shapes take precedence, and the config supplies what cannot be inferred from them.
struct Quantization {
  Packing packing = Packing::kGptq;
  Scheme scheme;  // the default for the decoder's layers
  // Modules that differ from `scheme`; nullopt means not quantized. The key is the module's name, without whatever
  // precedes "layers.".
  std::map<std::string, std::optional<Scheme>> exceptions;

  // How the module is quantized, or nullopt if it is not.
  [[nodiscard]] std::optional<Scheme> scheme_of(const std::string& module) const {
    const size_t layers = module.find("layers.");
    // A multi-token prediction head has names such as "mtp.layers.0", which must not be taken for the decoder's layers.
    // Its modules are looked up by their whole names, and `scheme` does not apply to them.
    const bool is_in_layer = layers != std::string::npos && !module.starts_with("mtp.");
    const auto found = exceptions.find(is_in_layer ? module.substr(layers) : module);
    if (found != exceptions.end()) return found->second;
    return is_in_layer ? std::optional(scheme) : std::nullopt;
  }
};

struct StoredTensor {
  std::string name;
  std::string path;
  int64_t offset = 0;
  std::string dtype;  // safetensors' or ggml's name for the type, such as "BF16" or "Q4_K"
  std::vector<int64_t> shape;
  // The file's mtime when its header was read. Loading fails if it has changed since; 0 skips that check.
  int64_t modified_ns = 0;
  // Empty unless the file stores the rows, or the columns, in another order than the model expects: see AxisOrder.
  std::vector<int32_t> row_order;
  std::vector<int32_t> column_order;
};

struct CheckpointSpec {
  std::string source;                                // the model's name, for error messages
  std::optional<std::vector<StoredTensor>> tensors;  // if absent, weights are random
  std::optional<Quantization> quantization;
};

enum class DType : uint8_t { kBf16, kFp16, kFp32, kInt32, kInt64, kInt8, kFp8, kGgml };

constexpr int64_t element_bytes(DType type) {
  switch (type) {
    case DType::kInt8:
    case DType::kFp8:
    case DType::kGgml:
      return 1;
    case DType::kBf16:
    case DType::kFp16:
      return 2;
    case DType::kInt64:
      return 8;
    case DType::kFp32:
    case DType::kInt32:
      break;
  }
  return 4;
}

// Maps an index along a tensor's axis, as the model expects it, to the index in the file. The axis is cut into runs of
// `run_size` indices, and the model's run i is the file's run runs[i].
struct AxisOrder {
  std::span<const int32_t> runs;  // empty if the file has the same order
  int64_t run_size = 0;

  int64_t operator()(int64_t index) const {
    return runs.empty() ? index : runs[index / run_size] * run_size + index % run_size;
  }
};

struct GgmlType;

// A matrix, or a vector viewed as one row. Elements are read with memcpy, since a file need not align them. address()
// and at() take a row and column as stored in the file. Only number() applies `row_order` and `column_order`.
struct TensorView {
  const std::byte* data = nullptr;
  DType type = DType::kBf16;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_bytes = 0;
  const GgmlType* ggml = nullptr;  // the block type, for DType::kGgml
  AxisOrder row_order;
  AxisOrder column_order;

  [[nodiscard]] bool is_reordered() const { return !row_order.runs.empty() || !column_order.runs.empty(); }

  [[nodiscard]] const std::byte* address(int64_t row, int64_t column) const {
    return data + row * row_bytes + column * element_bytes(type);
  }

  template <typename T>
  [[nodiscard]] T at(int64_t row, int64_t column) const {
    T value;
    std::memcpy(&value, data + row * row_bytes + column * sizeof(T), sizeof(T));
    return value;
  }

  [[nodiscard]] int64_t index(int64_t column) const {
    return type == DType::kInt64 ? at<int64_t>(0, column) : at<int32_t>(0, column);
  }

  [[nodiscard]] float number(int64_t row, int64_t column) const {
    row = row_order(row);
    column = column_order(column);
    if (type == DType::kGgml) return ggml_number(row, column);
    if (type == DType::kFp32) return at<float>(row, column);
    return type == DType::kBf16 ? to_float(at<Bf16>(row, column)) : to_float(at<Fp16>(row, column));
  }

  [[nodiscard]] float ggml_number(int64_t row, int64_t column) const;
};

// A tensor's role, which decides the dtypes that it may have and the distribution of its random values. kGains is a
// norm's weight, kCodes is quantized values packed in int32 words, kByteCodes is int8 or FP8 values, and kGroups is
// act-order's g_idx (each input channel's quantization group).
enum class Content : uint8_t { kWeights, kGains, kScales, kCodes, kByteCodes, kGroups, kIndices };

class Checkpoint : NoCopy {
 public:
  explicit Checkpoint(const CheckpointSpec& spec) : source_(spec.source), quantization_(spec.quantization) {}
  virtual ~Checkpoint() = default;

  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] const std::optional<Quantization>& quantization() const { return quantization_; }

  // Empty if the tensor is not in the files, and always empty for random weights.
  [[nodiscard]] virtual std::optional<std::vector<int64_t>> shape_of(const std::string& name) const = 0;
  [[nodiscard]] bool has(const std::string& name) const { return shape_of(name).has_value(); }
  [[nodiscard]] virtual bool is_quantized(const std::string& module) const = 0;

  // Throws unless the tensor exists, has this shape, and has a dtype that suits `content`.
  [[nodiscard]] virtual TensorView tensor(const std::string& name, const std::vector<int64_t>& shape,
                                          Content content) const = 0;

  // Starts reading the tensor from disk. This is needed because the loader reads a tensor out of order, which defeats
  // the OS's own read-ahead.
  virtual void prefetch(const TensorView& /*tensor*/) const {}

  // Throws if a file has changed or become unreadable since it was opened.
  virtual void check_intact() const {}

  // Caches the result of `compute` under `key`. For slow checks that every rank would otherwise repeat, such as whether
  // the LM head equals the embedding.
  [[nodiscard]] bool memoized(const std::string& key, const std::function<bool()>& compute) const {
    const std::scoped_lock lock(memo_mutex_);
    if (!memo_.contains(key)) memo_.emplace(key, compute());
    return memo_.at(key);
  }

 private:
  std::string source_;
  std::optional<Quantization> quantization_;
  mutable std::mutex memo_mutex_;
  mutable std::map<std::string, bool> memo_;
};

std::unique_ptr<Checkpoint> open_mapped_checkpoint(const CheckpointSpec& spec);
std::unique_ptr<Checkpoint> make_random_checkpoint(const CheckpointSpec& spec);

// Calls `read`. If a checkpoint file changes or becomes unreadable meanwhile, this throws an error that names the file,
// instead of crashing. All reads of tensor data must happen inside `read`. Null checkpoints are skipped.
void read_checkpoints(const std::vector<const Checkpoint*>& checkpoints, const std::function<void()>& read);

inline std::unique_ptr<Checkpoint> open_checkpoint(const CheckpointSpec& spec) {
  return spec.tensors ? open_mapped_checkpoint(spec) : make_random_checkpoint(spec);
}

}  // namespace ampflash
