// Random weights for --load-format dummy. To save host memory and time, a tensor is a view into a small pool of random
// values. Its rows overlap: each starts only kRowStep elements after the previous one.
#include <algorithm>
#include <numeric>
#include <random>

#include "core/errors.h"
#include "weights/checkpoint.h"

namespace ampflash {
namespace {

constexpr int64_t kPoolSize = 1 << 22;
constexpr int64_t kRowStep = 3;

template <typename Draw>
auto make_pool(const Draw& draw) {
  std::mt19937 engine(kPoolSize);
  std::vector<decltype(draw(engine))> pool(kPoolSize);
  std::ranges::generate(pool, [&] { return draw(engine); });
  return pool;
}

std::vector<Bf16> uniform_pool(float low, float high) {
  return make_pool([&](std::mt19937& engine) { return to_bf16(std::uniform_real_distribution(low, high)(engine)); });
}

class RandomCheckpoint final : public Checkpoint {
 public:
  using Checkpoint::Checkpoint;

  [[nodiscard]] std::optional<std::vector<int64_t>> shape_of(const std::string& /*name*/) const override {
    return std::nullopt;
  }

  [[nodiscard]] bool is_quantized(const std::string& module) const override { return scheme_of(module).has_value(); }

  [[nodiscard]] TensorView tensor(const std::string& name, const std::vector<int64_t>& shape,
                                  Content content) const override {
    const int64_t rows = std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies{});
    const int64_t slack = kPoolSize - rows * kRowStep - shape.back();
    if (slack <= 0) throw Error(concat(name, " is too large for --load-format dummy"));
    const auto first = static_cast<int64_t>(std::hash<std::string>{}(name) % slack);
    const auto view = [&](const auto& pool, DType type) {
      return TensorView{reinterpret_cast<const std::byte*>(pool.data() + first), type, rows, shape.back(),
                        kRowStep * element_bytes(type)};
    };
    if (content == Content::kCodes) return view(codes_, DType::kInt32);
    if (content == Content::kByteCodes) return view(codes_, DType::kFp8);
    if (content == Content::kGroups) return scattered_groups(name, static_cast<int>(shape.back()));
    if (content == Content::kIndices) return view(indices_, DType::kInt32);
    return view(content == Content::kWeights ? weights_ : content == Content::kGains ? gains_ : scales_, DType::kBf16);
  }

 private:
  [[nodiscard]] std::optional<Scheme> scheme_of(const std::string& module) const {
    const std::optional<Quantization>& settings = quantization();
    return settings ? settings->scheme_of(module) : std::nullopt;
  }

  // A random g_idx for act-order. Modules with the same input size get the same one, as real Q, K and V projections do,
  // so that they can be fused.
  [[nodiscard]] TensorView scattered_groups(const std::string& name, int inputs) const {
    const int group_size = scheme_of(name.substr(0, name.rfind('.'))).value_or(Scheme{}).group_size;
    const std::scoped_lock lock(groups_mutex_);
    std::vector<int32_t>& groups = groups_[{inputs, group_size}];
    if (groups.empty()) {
      for (int input = 0; input < inputs; ++input) groups.push_back(group_size > 0 ? input / group_size : 0);
      std::ranges::shuffle(groups, std::mt19937(inputs));
    }
    return {reinterpret_cast<const std::byte*>(groups.data()), DType::kInt32, 1, inputs, 0};
  }

  float largest_scale_ = MatrixFormat{scheme_of("layers.").value_or(Scheme{}).codec}.bits() == 4 ? 0.005F : 0.0003F;
  std::vector<Bf16> weights_ = uniform_pool(-0.03F, 0.03F);
  std::vector<Bf16> gains_ = uniform_pool(0.4F, 0.6F);
  std::vector<Bf16> scales_ = uniform_pool(-largest_scale_, largest_scale_);
  std::vector<uint32_t> codes_ = make_pool([](std::mt19937& engine) { return static_cast<uint32_t>(engine()); });
  std::vector<int32_t> indices_ = std::vector<int32_t>(kPoolSize);
  mutable std::mutex groups_mutex_;
  mutable std::map<std::pair<int, int>, std::vector<int32_t>> groups_;
};

}  // namespace

std::unique_ptr<Checkpoint> make_random_checkpoint(const CheckpointSpec& spec) {
  return std::make_unique<RandomCheckpoint>(spec);
}

}  // namespace ampflash
