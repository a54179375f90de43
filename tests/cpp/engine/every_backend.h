// Runs a test on the CPU, on the GPU, and on the GPU with launches planned for an RTX 3090.
#pragma once

#include <gtest/gtest.h>

#include <random>
#include <vector>

#include "backend/backend.h"
#include "backend/team.h"

namespace ampflash::testing {

enum class Target : uint8_t { kCpu, kCuda, kCudaAs3090 };

bool has_card();

// Made where the back end computes, and read back on demand.
template <typename T>
struct DeviceArray {
  Backend* backend;
  Buffer buffer;
  size_t size;

  [[nodiscard]] T* get() const { return reinterpret_cast<T*>(buffer.get()); }
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(size);
    backend->copy(values.data(), get(), size * sizeof(T));
    backend->synchronize();
    return values;
  }
};

template <typename T>
DeviceArray<T> upload(Backend& backend, const std::vector<T>& values) {
  DeviceArray<T> array{&backend, backend.allocate(values.size() * sizeof(T)), values.size()};
  backend.copy(array.get(), values.data(), values.size() * sizeof(T));
  return array;
}

class EveryBackend : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  [[nodiscard]] Backend& backend() const { return *backend_; }

  template <typename T>
  DeviceArray<T> put(const std::vector<T>& values) {
    return upload(backend(), values);
  }

  std::vector<float> random_floats(size_t count, float mean = 0, float deviation = 1);
  std::vector<Bf16> random_bf16(size_t count, float deviation = 1);

  std::mt19937 random_{7};

 private:
  Team team_{1};
  std::unique_ptr<Backend> backend_;
};

inline constexpr Bf16 kBf16Nan{0x7fff};

// Half a step of bf16, relative.
inline constexpr double kBf16Rounding = 0x1p-8;

}  // namespace ampflash::testing
