#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "backend/arena.h"
#include "core/thread_pool.h"
#include "weights/matrix_recipe.h"

namespace ampflash {

// Puts weights on a rank's device. With an arena that only counts, it checks them and moves nothing.
class Loader {
 public:
  Loader(Backend& backend, Arena& arena, int threads) : backend_(backend), arena_(arena), threads_(threads) {}

  Matrix matrix(const MatrixRecipe& recipe);
  // Tokens past the table's last are zero.
  Remainders remainders(const StoredLinear& table, Range tokens);
  const float* gains(const Checkpoint& checkpoint, const std::string& name, int size);

  template <typename T>
  const T* array(const std::vector<T>& values) {
    T* destination = arena_.take<T>(values.size());
    if (!arena_.only_counts()) backend_.copy(destination, values.data(), values.size() * sizeof(T));
    return destination;
  }

 private:
  // Fills `count` items on the host's threads, and sends them to the device.
  void stream(std::byte* destination, int64_t count, int64_t item_bytes,
              const std::function<void(int, std::byte*)>& fill);

  Backend& backend_;
  Arena& arena_;
  ThreadPool threads_;
  Buffer staging_{nullptr, nullptr};  // two halves: one is packed while the other travels
  int next_half_ = 0;
};

}  // namespace ampflash
