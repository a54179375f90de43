// Loads the checkpoints in tests/formats, which the quantizers themselves wrote, and compares our matmuls with those of
// each quantizer's own dequantized weights.
#include <cmath>

#include "core/errors.h"
#include "every_backend.h"
#include "format_fixtures.h"
#include "weights/loader.h"

namespace ampflash::testing {
namespace {

std::unique_ptr<Checkpoint> open_file(const std::string& name, const std::optional<Quantization>& quantization = {}) {
  return open_mapped_checkpoint({name, list_tensors(fixture_path(name)), quantization});
}

struct Fixture {
  std::string name;
  Packing packing;
  int group_size = 64;      // used where the tensors' shapes do not imply one
  double tolerance = 1e-5;  // absolute; outputs are of order 1
};

// Tolerances for the two cases in which loading loses precision: fp32 scales that are rounded to fp16, and fused
// modules of different formats that are converted to bf16.
constexpr double kRoundedScales = 4 * 0x1p-11;
constexpr double kRoundedWeights = 4 * kBf16Rounding;

std::vector<Fixture> fixtures() {
  return {{"autoround-mixed", Packing::kGptq},
          {"autoround-awq", Packing::kAwq},
          {"autoround-v2", Packing::kGptqV2},
          {"gptq-v1", Packing::kGptq},
          {"gptq-v2-act-order", Packing::kGptqV2},
          {"gptq-int8-act-order", Packing::kGptq},
          {"awq", Packing::kAwq},
          {"ct-fp8", Packing::kCompressedTensors, -1},
          {"ct-mixed", Packing::kCompressedTensors},
          {"ct-act-order", Packing::kCompressedTensors},
          {"fp8-blocks", Packing::kCompressedTensors, 64, kRoundedScales}};
}

struct Shape {
  const char* module;
  int outputs;
  int inputs;
};

constexpr Shape kDown{"mlp.down_proj", 64, 192};
constexpr std::array kShapes{Shape{"self_attn.q_proj", 128, 64},
                             Shape{"self_attn.k_proj", 64, 64},
                             Shape{"self_attn.v_proj", 64, 64},
                             Shape{"self_attn.o_proj", 64, 128},
                             Shape{"mlp.gate_proj", 192, 64},
                             Shape{"mlp.up_proj", 192, 64},
                             kDown};
constexpr int kProbes = 2;
constexpr int kProbeInputs = 192;

struct Module {
  Module(const Fixture& fixture, const Shape& shape)
      : weights(open_file(fixture.name + "/model",
                          Quantization{fixture.packing, {.group_size = fixture.group_size, .block_outputs = 32}})),
        expected(open_file(fixture.name + "/expected")),
        stored(*weights, concat("model.layers.0.", shape.module), shape.outputs, shape.inputs),
        outputs(expected->tensor(stored.module() + ".products", {kProbes, shape.outputs}, Content::kWeights)) {}

  std::unique_ptr<Checkpoint> weights;
  std::unique_ptr<Checkpoint> expected;
  StoredLinear stored;
  TensorView outputs;
};

class MatmulCheck {
 public:
  explicit MatmulCheck(Backend& backend) : backend_(backend) {}

  // Fuses the modules with interleaved outputs, shards the inputs over `ranks`, and checks the sum of the matmuls.
  void expect(const std::vector<const Module*>& modules, int ranks, double tolerance) {
    const int outputs = modules[0]->stored.outputs();
    const int width = outputs * static_cast<int>(modules.size());
    const int inputs = modules[0]->stored.inputs() / ranks;
    const TensorView probes = modules[0]->expected->tensor("probes", {kProbes, kProbeInputs}, Content::kWeights);
    std::vector<Bf16> x(size_t{kProbes} * kProbeInputs);
    for (int i = 0; i < std::ssize(x); ++i) x[i] = to_bf16(probes.number(i / kProbeInputs, i % kProbeInputs));
    const auto device_x = upload(backend_, x);
    std::vector<MatrixPart> parts;
    parts.reserve(modules.size());
    for (const Module* module : modules) parts.push_back({module->stored, {0, outputs}});

    std::vector<float> sums(size_t{kProbes} * width);
    const auto out = upload(backend_, sums);
    for (int first = 0; first < ranks * inputs; first += inputs) {
      const MatrixRecipe recipe(parts, Join::kInterleaved, {first, inputs});
      // Only the sum over ranks is compared, so one rank's fallback to bf16 widens the tolerance for the whole sum.
      if (recipe.shape().format.codec == Codec::kBf16) tolerance = std::max(tolerance, kRoundedWeights);
      backend_.linear(
          {out.get(), width, device_x.get() + first, kProbeInputs, kProbes, loader_.matrix(recipe), Epilogue::kFloat});
      std::ranges::transform(sums, out.read(), sums.begin(), std::plus{});
    }
    for (int i = 0; i < kProbes * width; ++i) {
      const float wanted = modules[i % modules.size()]->outputs.number(i / width, i % width / std::ssize(modules));
      ASSERT_NEAR(sums[i], wanted, tolerance) << ranks << " ranks, element " << i;
    }
  }

 private:
  Backend& backend_;
  Arena arena_{backend_.allocate(32 << 20)};
  Loader loader_{backend_, arena_, 1};
};

Codec codec_of(const std::vector<const Module*>& modules, Codec widest = Codec::kBf16) {
  std::vector<const StoredLinear*> stored;
  stored.reserve(modules.size());
  for (const Module* module : modules) stored.push_back(&module->stored);
  return arrange(stored, {0, stored[0]->inputs()}, widest).format.codec;
}

TEST_P(EveryBackend, FormatsGiveTheirToolsValuesOnAnyRanks) {
  MatmulCheck matmuls(backend());
  for (const Fixture& fixture : fixtures()) {
    for (const Shape& shape : kShapes) {
      SCOPED_TRACE(concat(fixture.name, ", ", shape.module));
      const Module module(fixture, shape);
      EXPECT_EQ(codec_of({&module}), module.stored.codec());
      for (const int ranks : {1, 2, 4}) matmuls.expect({&module}, ranks, fixture.tolerance);
    }
  }
}

TEST_P(EveryBackend, FormatsShareAMatrixWithAnyOther) {
  MatmulCheck matmuls(backend());
  const std::vector<Fixture> all = fixtures();
  for (size_t first = 0; first < all.size(); ++first) {
    for (size_t second = 0; second < first; ++second) {
      SCOPED_TRACE(concat(all[first].name, " with ", all[second].name));
      const Module one(all[first], kDown);
      const Module other(all[second], kDown);
      matmuls.expect({&one, &other}, 1, std::max(all[first].tolerance, all[second].tolerance));
    }
  }
}

TEST(Formats, MixedModulesTakeTheNarrowestCodecThatHoldsThem) {
  const Module int4({"awq", Packing::kAwq}, kDown);
  const Module int8({"ct-mixed", Packing::kCompressedTensors}, kDown);
  const Module fp8({"ct-fp8", Packing::kCompressedTensors, -1}, kDown);
  EXPECT_EQ(codec_of({&int4, &int8}), Codec::kInt8);
  EXPECT_EQ(codec_of({&fp8, &int4}), Codec::kFp8);
  EXPECT_EQ(codec_of({&int8, &int4, &fp8}), Codec::kBf16);
  EXPECT_EQ(codec_of({&fp8}, Codec::kInt8), Codec::kFp8);
  EXPECT_EQ(codec_of({&fp8}, Codec::kInt4), Codec::kInt4);
}

// Tensors in host memory, which a test can overwrite to see whether they are scanned again.
struct WritableCheckpoint final : Checkpoint {
  WritableCheckpoint() : Checkpoint({.quantization = Quantization{Packing::kGptqV2, {.symmetric = false}}}) {}

  std::optional<std::vector<int64_t>> shape_of(const std::string& /*name*/) const override { return std::nullopt; }
  bool is_quantized(const std::string& module) const override { return module.starts_with("layers."); }
  TensorView tensor(const std::string& name, const std::vector<int64_t>& shape, Content content) const override {
    const DType type = content == Content::kCodes ? DType::kInt32 : DType::kBf16;
    const auto& bytes = tensors.try_emplace(name, 1024, std::byte{0x88}).first->second;
    return {bytes.data(), type, shape[0], shape[1], shape[1] * element_bytes(type)};
  }

  mutable std::map<std::string, std::vector<std::byte>> tensors;
};

// Every rank compares the LM head with the embedding through its own objects, so the checkpoint must cache the result.
TEST(Formats, TablesAreComparedOncePerCheckpoint) {
  WritableCheckpoint checkpoint;
  const auto same = [&](const char* one, const char* other) {
    return StoredLinear(checkpoint, one, 8, 8).same_floats_as({checkpoint, other, 8, 8});
  };
  EXPECT_TRUE(same("lm_head", "embed_tokens"));
  checkpoint.tensors.at("lm_head.weight")[127] = std::byte{0};
  EXPECT_TRUE(same("lm_head", "embed_tokens"));
  EXPECT_FALSE(same("lm_head", "another_table"));
}

TEST(Formats, ZeroPointsAreScannedOncePerCheckpoint) {
  WritableCheckpoint checkpoint;
  const auto has_zeros = [&](const char* module) {
    return StoredLinear(checkpoint, module, 8, 8).quantized()->has_zeros();
  };
  EXPECT_FALSE(has_zeros("layers.0"));
  checkpoint.tensors.at("layers.0.qzeros")[3] = std::byte{0x78};
  checkpoint.tensors["layers.1.qzeros"] = checkpoint.tensors.at("layers.0.qzeros");
  EXPECT_FALSE(has_zeros("layers.0"));
  EXPECT_TRUE(has_zeros("layers.1"));
}

}  // namespace
}  // namespace ampflash::testing
