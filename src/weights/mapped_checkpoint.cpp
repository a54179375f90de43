#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <span>

#include "core/errors.h"
#include "weights/checkpoint.h"
#include "weights/ggml_types.h"
#include "weights/mapped_file.h"

namespace ampflash {
namespace {

std::optional<DType> fitting_type(const std::string& dtype, Content content) {
  if (content == Content::kByteCodes) {
    if (dtype == "I8") return DType::kInt8;
    if (dtype == "F8_E4M3") return DType::kFp8;
    return std::nullopt;
  }
  if (content == Content::kCodes || content == Content::kGroups || content == Content::kIndices) {
    if (dtype == "I32") return DType::kInt32;
    if (dtype == "I64" && content == Content::kIndices) return DType::kInt64;
    return std::nullopt;
  }
  if (dtype == "BF16") return DType::kBf16;
  if (dtype == "F16") return DType::kFp16;
  if (dtype == "F32") return DType::kFp32;
  if (content == Content::kWeights && find_ggml_type(dtype) != nullptr) return DType::kGgml;
  return std::nullopt;
}

AxisOrder order_of(const StoredTensor& tensor, const std::vector<int32_t>& runs, int64_t size) {
  if (runs.empty()) return {};
  std::vector<int32_t> sorted = runs;
  std::ranges::sort(sorted);
  if (size % std::ssize(runs) != 0 || sorted.front() != 0 || sorted.back() != std::ssize(runs) - 1 ||
      std::ranges::adjacent_find(sorted) != sorted.end()) {
    throw Error(concat(tensor.path, ": the order given for ", tensor.name, " is no permutation of an axis of ", size));
  }
  return {runs, size / std::ssize(runs)};
}

std::string spell(const std::vector<int64_t>& shape) {
  std::string text;
  for (const int64_t size : shape) text += concat(text.empty() ? "" : ", ", size);
  return "[" + text + "]";
}

class MappedCheckpoint final : public Checkpoint {
 public:
  explicit MappedCheckpoint(const CheckpointSpec& spec) : Checkpoint(spec) {
    for (const StoredTensor& tensor : spec.tensors.value_or(std::vector<StoredTensor>{})) {
      files_.try_emplace(tensor.path, tensor.path, tensor.modified_ns);
      tensors_.emplace(tensor.name, tensor);
    }
  }

  [[nodiscard]] std::optional<std::vector<int64_t>> shape_of(const std::string& name) const override {
    const auto found = tensors_.find(name);
    return found == tensors_.end() ? std::nullopt : std::optional(found->second.shape);
  }

  [[nodiscard]] bool is_quantized(const std::string& module) const override {
    const auto plain = tensors_.find(module + ".weight");
    return has(module + ".qweight") || has(module + ".weight_packed") ||
           (plain != tensors_.end() && fitting_type(plain->second.dtype, Content::kByteCodes));
  }

  [[nodiscard]] TensorView tensor(const std::string& name, const std::vector<int64_t>& shape,
                                  Content content) const override {
    if (!has(name)) {
      throw Error(concat(source(), " has no tensor ", name, "; its weights are incomplete or not those of its config"));
    }
    const StoredTensor& stored = tensors_.at(name);
    const std::optional<DType> type = fitting_type(stored.dtype, content);
    if (!type) {
      throw Error(concat(stored.path, ": ", name, " has the unsupported type ", stored.dtype,
                         "; use a checkpoint of 16-bit, FP8 (E4M3), int8 or int4 weights"));
    }
    if (stored.shape != shape) {
      throw Error(concat(stored.path, ": ", name, " has the shape ", spell(stored.shape), " but the config implies ",
                         spell(shape), content == Content::kCodes ? " (only 4 and 8 bits are supported)" : "",
                         "; the config and the weights must come from one model"));
    }
    const int64_t rows =
        shape.empty() ? 1 : std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies{});
    const int64_t columns = shape.empty() ? 1 : shape.back();
    const GgmlType* ggml = find_ggml_type(stored.dtype);
    if (ggml != nullptr && columns % ggml->block_inputs() != 0) {
      throw Error(concat(stored.path, ": ", name, " has rows of ", columns, ", but blocks of ", stored.dtype, " hold ",
                         ggml->block_inputs()));
    }
    const int64_t row_bytes =
        ggml != nullptr ? columns / ggml->block_inputs() * ggml->block_bytes : columns * element_bytes(*type);
    const std::span<const std::byte> file = files_.at(stored.path).bytes();
    if (stored.offset < 0 || stored.offset + rows * row_bytes > std::ssize(file)) {
      throw Error(concat(stored.path, " ends inside ", name, "; download the file again"));
    }
    return {file.data() + stored.offset,
            *type,
            rows,
            columns,
            row_bytes,
            ggml,
            order_of(stored, stored.row_order, rows),
            order_of(stored, stored.column_order, columns)};
  }

  void prefetch(const TensorView& tensor) const override {
    // Linux caps each MADV_WILLNEED at about the disk's read-ahead window, so a tensor is requested in chunks.
    constexpr int64_t kChunkBytes = 1 << 20;
    const auto skipped = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % sysconf(_SC_PAGESIZE));
    const int64_t bytes = skipped + tensor.rows * tensor.row_bytes;
    for (int64_t done = 0; done < bytes; done += kChunkBytes) {
      madvise(const_cast<std::byte*>(tensor.data) - skipped + done, std::min(kChunkBytes, bytes - done), MADV_WILLNEED);
    }
  }

  void check_intact() const override {
    for (const auto& [path, file] : files_) file.check_intact();
  }

 private:
  std::map<std::string, MappedFile> files_;
  std::map<std::string, StoredTensor> tensors_;
};

}  // namespace

std::unique_ptr<Checkpoint> open_mapped_checkpoint(const CheckpointSpec& spec) {
  return std::make_unique<MappedCheckpoint>(spec);
}

void read_checkpoints(const std::vector<const Checkpoint*>& checkpoints, const std::function<void()>& read) {
  const auto check_all = [&] {
    for (const Checkpoint* checkpoint : checkpoints) {
      if (checkpoint != nullptr) checkpoint->check_intact();
    }
  };
  try {
    survive_read_faults(read);
  } catch (...) {
    check_all();  // a changed file may be what made `read` throw, and is then the better error to report
    throw;
  }
  check_all();
}

}  // namespace ampflash
