// The files of tests/formats, which the quantizers wrote, against the products of their own dequantized weights.
#include <cmath>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "core/errors.h"
#include "every_backend.h"
#include "weights/loader.h"

namespace ampflash::testing {
namespace {

// Reads the headers that the safetensors library writes: "name":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]}
std::vector<StoredTensor> list_tensors(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  int64_t length = 0;
  if (!file.read(reinterpret_cast<char*>(&length), sizeof(length))) throw Error(concat("cannot read ", path));
  std::string header(length, ' ');
  file.read(header.data(), length);
  std::ranges::replace_if(header, [](char c) { return std::strchr("\":{}[],", c) != nullptr; }, ' ');
  std::istringstream words(header);
  std::vector<StoredTensor> tensors;
  for (std::string previous, word; words >> word; previous = word) {
    if (word != "dtype") continue;
    StoredTensor& tensor = tensors.emplace_back(previous, path);
    words >> tensor.dtype >> word;
    while (words >> word && word != "data_offsets") tensor.shape.push_back(std::stoll(word));
    words >> tensor.offset;
    tensor.offset += length + 8;
  }
  return tensors;
}

std::unique_ptr<Checkpoint> open_file(const std::string& name, const std::optional<Quantization>& quantization = {}) {
  const auto path = std::filesystem::path(__FILE__).parent_path() / "../../formats" / (name + ".safetensors");
  return open_mapped_checkpoint({name, list_tensors(path), quantization});
}

struct Fixture {
  std::string name;
  Packing packing;
  int group_size = 64;      // where the tensors leave it open
  double tolerance = 1e-5;  // outputs are near 1
};

// Scales in fp32 are rounded to fp16, and weights with no common codec to bf16.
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
        products(expected->tensor(stored.module() + ".products", {kProbes, shape.outputs}, Content::kWeights)) {}

  std::unique_ptr<Checkpoint> weights;
  std::unique_ptr<Checkpoint> expected;
  StoredLinear stored;
  TensorView products;
};

class Products {
 public:
  explicit Products(Backend& backend) : backend_(backend) {}

  // Interleaves the modules' outputs, and adds up the ranks' shares of the inputs.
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
      // The reference has one product for all ranks, so any of them may have rounded it.
      if (recipe.shape().format.codec == Codec::kBf16) tolerance = std::max(tolerance, kRoundedWeights);
      backend_.linear(
          {out.get(), width, device_x.get() + first, kProbeInputs, kProbes, loader_.matrix(recipe), Epilogue::kFloat});
      std::ranges::transform(sums, out.read(), sums.begin(), std::plus{});
    }
    for (int i = 0; i < kProbes * width; ++i) {
      const float wanted = modules[i % modules.size()]->products.number(i / width, i % width / std::ssize(modules));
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
  Products products(backend());
  for (const Fixture& fixture : fixtures()) {
    for (const Shape& shape : kShapes) {
      SCOPED_TRACE(concat(fixture.name, ", ", shape.module));
      const Module module(fixture, shape);
      EXPECT_EQ(codec_of({&module}), module.stored.codec());
      for (const int ranks : {1, 2, 4}) products.expect({&module}, ranks, fixture.tolerance);
    }
  }
}

TEST_P(EveryBackend, FormatsShareAMatrixWithAnyOther) {
  Products products(backend());
  const std::vector<Fixture> all = fixtures();
  for (size_t first = 0; first < all.size(); ++first) {
    for (size_t second = 0; second < first; ++second) {
      SCOPED_TRACE(concat(all[first].name, " with ", all[second].name));
      const Module one(all[first], kDown);
      const Module other(all[second], kDown);
      products.expect({&one, &other}, 1, std::max(all[first].tolerance, all[second].tolerance));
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

TEST(Formats, AQuestionIsSettledOnce) {
  const auto checkpoint = open_file("awq/expected");
  EXPECT_TRUE(checkpoint->settled("one", [] { return true; }));
  EXPECT_FALSE(checkpoint->settled("another", [] { return false; }));
  EXPECT_TRUE(checkpoint->settled("one", [] { return false; }));
}

}  // namespace
}  // namespace ampflash::testing
