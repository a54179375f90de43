#include "every_backend.h"

#include <algorithm>

#include "backend/cuda_backend.h"
#include "backend/deferred_backend.h"

namespace ampflash::testing {

bool has_card() {
  try {
    return !cards().empty();
  } catch (const Error&) {
    return false;
  }
}

void EveryBackend::SetUp() {
  if (GetParam() == Target::kCpu) {
    backend_ = std::move(make_deferred_backends(team_, 2)[0]);
  } else if (has_card()) {
    backend_ = std::make_unique<CudaBackend>(
        CudaRank{.stream = make_stream(0),
                 .team = &team_,
                 .multiprocessors = GetParam() == Target::kCudaAs3090 ? planned_multiprocessors() : 0});
  } else {
    END_FOR_LACK_OF_A_CARD();
  }
  backend_->allocate_workspace({.sampled_rows = 256, .vocab_size = kMaxVocabSize});
}

std::vector<float> EveryBackend::random_floats(size_t count, float mean, float deviation) {
  std::vector<float> values(count);
  std::normal_distribution normal(mean, deviation);
  std::ranges::generate(values, [&] { return normal(random_); });
  return values;
}

std::vector<Bf16> EveryBackend::random_bf16(size_t count, float deviation) {
  std::vector<Bf16> values(count);
  std::ranges::transform(random_floats(count, 0, deviation), values.begin(), to_bf16);
  return values;
}

std::vector<Bf16> identity_matrix(size_t size) {
  std::vector<Bf16> matrix(size * size);
  for (size_t i = 0; i < size; ++i) matrix[i * (size + 1)] = to_bf16(1);
  return matrix;
}

std::string target_name(const ::testing::TestParamInfo<Target>& test) {
  return std::array{"Cpu", "Cuda", "CudaAs3090"}.at(static_cast<size_t>(test.param));
}

INSTANTIATE_TEST_SUITE_P(On, EveryBackend, ::testing::ValuesIn(kTargets), target_name);

}  // namespace ampflash::testing
