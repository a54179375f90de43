// Runs a test three times: on the CPU (with work deferred until a wait, as on a GPU), on the GPU, and on the GPU with
// the grid sizes of an RTX 3090.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "../test_card.h"
#include "backend/backend.h"
#include "backend/team.h"

namespace ampflash::testing {

enum class Target : uint8_t { kCpu, kCuda, kCudaAs3090 };
inline constexpr std::array kTargets{Target::kCpu, Target::kCuda, Target::kCudaAs3090};

std::string target_name(const ::testing::TestParamInfo<Target>& test);

bool has_card();

// Sets an environment variable until the end of the scope.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value, 1);
  }
  ~ScopedVariable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

// An array in the back end's memory. `read` waits for all queued work and copies the array to the host.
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

// Activations that make a matmul read out its weights.
std::vector<Bf16> identity_matrix(size_t size);

inline constexpr Bf16 kBf16Nan{0x7fff};

// The largest relative error of rounding to bf16.
inline constexpr double kBf16Rounding = 0x1p-8;

}  // namespace ampflash::testing
