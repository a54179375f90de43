#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "backend/arena.h"
#include "core/thread_pool.h"
#include "weights/matrix_recipe.h"

namespace ampflash {

// Uploads weights to a rank's device. During memory planning the arena only counts bytes, and nothing is uploaded.
class Loader {
 public:
  Loader(Backend& backend, Arena& arena, int threads) : backend_(backend), arena_(arena), threads_(threads) {}

  Matrix matrix(const MatrixRecipe& recipe);
  // Uploads one matrix for each of a layer's experts, consecutive in memory and all in one format. Returns expert 0's
  // matrix. experts[i] lists expert i's parts, and the other arguments are as for MatrixRecipe's constructor.
  Matrix stack(const std::vector<std::vector<MatrixPart>>& experts, Join join, Range inputs, Codec float_codec);
  // Uploads the modules' weights as one untiled bf16 matrix, [all modules' outputs][inputs], dequantizing if needed.
  const Bf16* bf16_rows(std::span<const StoredLinear> modules);
  // An embedding or LM head may be quantized to 8 bits, with each weight's high and low four bits stored apart. This
  // uploads the low bits (the remainders) for the token ids in `tokens`. Ids past the table's end get zeros.
  Remainders remainders(const StoredLinear& table, Range tokens);
  // Uploads a norm's weights in fp32, with `offset` added to each.
  const float* gains(const Checkpoint& checkpoint, const std::string& name, int size, float offset = 0);

  template <typename T>
  const T* array(const std::vector<T>& values) {
    T* destination = arena_.take<T>(values.size());
    if (!arena_.only_counts()) backend_.copy(destination, values.data(), values.size() * sizeof(T));
    return destination;
  }

  // Memory that starts as zeros, and that kernels may write.
  template <typename T>
  T* zeros(size_t count) {
    return const_cast<T*>(array(std::vector<T>(count)));
  }

 private:
  // Uploads `count` items of `item_bytes` each to `destination`. The thread pool calls fill(index, address) to write
  // each item to the staging buffer, from which it is uploaded.
  void stream(std::byte* destination, int64_t count, int64_t item_bytes,
              const std::function<void(int, std::byte*)>& fill);

  Backend& backend_;
  Arena& arena_;
  ThreadPool threads_;
  Buffer staging_;  // double-buffered: one half is filled while the other is uploaded
  int next_half_ = 0;
};

}  // namespace ampflash
