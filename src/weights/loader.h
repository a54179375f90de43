#pragma once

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
  const float* gains(const Checkpoint& checkpoint, const std::string& name, int size);

  template <typename T>
  const T* array(const std::vector<T>& values) {
    T* destination = arena_.take<T>(values.size());
    if (!arena_.only_counts()) backend_.copy(destination, values.data(), values.size() * sizeof(T));
    return destination;
  }

 private:
  Backend& backend_;
  Arena& arena_;
  ThreadPool threads_;
  Buffer staging_{nullptr, nullptr};  // two halves: one is packed while the other travels
  int next_half_ = 0;
};

}  // namespace ampflash
