// Weights in ggml's block types, from the file to the matmul. The tensors are made of blocks that llama.cpp's quantizer
// wrote, and the expected values are the `gguf` package's: see tests/formats/make_ggml.py.
#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>

#include "every_backend.h"
#include "format_fixtures.h"
#include "references.h"
#include "weights/loader.h"

namespace ampflash::testing {
namespace {

constexpr std::array kTypes{"Q4_0", "Q4_1", "Q5_0", "Q5_1",  "Q8_0",   "Q3_K",
                            "Q4_K", "Q5_K", "Q6_K", "IQ3_S", "IQ4_NL", "IQ4_XS"};

using Rows = std::vector<std::vector<float>>;

// The fixture's tensor `name`, row by row.
template <typename T>
std::vector<std::vector<T>> read_fixture(const std::string& name) {
  static const std::vector<StoredTensor> tensors = list_tensors(fixture_path("ggml"));
  const StoredTensor& tensor = *std::ranges::find(tensors, name, &StoredTensor::name);
  std::vector rows(tensor.shape[0], std::vector<T>(tensor.shape[1]));
  std::ifstream file(tensor.path, std::ios::binary);
  file.seekg(tensor.offset);
  for (auto& row : rows) file.read(reinterpret_cast<char*>(row.data()), std::ssize(row) * int{sizeof(T)});
  return rows;
}

struct Module {
  std::string type;
  int outputs;
  int inputs;
  std::vector<int32_t> row_order;
  std::vector<int32_t> column_order;
};

template <typename T>
std::vector<T> in_order(const std::vector<T>& stored, const std::vector<int32_t>& order) {
  if (order.empty()) return stored;
  const std::ptrdiff_t size = std::ssize(stored) / std::ssize(order);
  std::vector<T> items;
  for (const int32_t run : order) std::copy_n(stored.begin() + run * size, size, std::back_inserter(items));
  return items;
}

// A checkpoint of modules whose blocks are drawn from the fixture's. The type "F32" takes Q4_K's values, rounded to
// bf16.
class Modules {
 public:
  explicit Modules(const std::vector<Module>& modules) {
    const std::string& path = file_.path;
    std::ofstream file(path, std::ios::binary);
    std::vector<StoredTensor> tensors;
    for (const Module& module : modules) {
      tensors.push_back({concat(tensors.size(), ".weight"),
                         path,
                         file.tellp(),
                         module.type,
                         {module.outputs, module.inputs},
                         0,
                         module.row_order,
                         module.column_order});
      values.push_back(write(module, file));
    }
    file.close();
    checkpoint_ = open_mapped_checkpoint({"test", tensors});
    for (const Module& module : modules)
      parts.push_back({{*checkpoint_, concat(parts.size()), module.outputs, module.inputs}, {0, module.outputs}});
  }

  std::vector<MatrixPart> parts;
  std::vector<Rows> values;

 private:
  Rows write(const Module& module, std::ofstream& file) {
    const bool is_float = module.type == "F32";
    const std::string type = is_float ? "Q4_K" : module.type;
    Rows known = read_fixture<float>(type + ".values");
    std::vector blocks = read_fixture<char>(type + ".blocks");
    for (size_t index = 0; index < known.size() && is_float; ++index) {
      for (float& value : known[index]) value = to_float(to_bf16(value));
      const auto* bytes = reinterpret_cast<const char*>(known[index].data());
      blocks[index].assign(bytes, bytes + known[index].size() * sizeof(float));
    }
    Rows rows(module.outputs);
    for (std::vector<float>& row : rows) {
      while (std::ssize(row) < module.inputs) {
        const size_t block = random_() % blocks.size();
        file.write(blocks[block].data(), std::ssize(blocks[block]));
        row.insert(row.end(), known[block].begin(), known[block].end());
      }
      row = in_order(row, module.column_order);
    }
    return in_order(rows, module.row_order);
  }

  std::mt19937 random_{3};
  struct TemporaryFile {
    ~TemporaryFile() { unlink(path.c_str()); }
    std::string path = std::filesystem::temp_directory_path() / concat("ampflash-", getpid(), ".gguf");
  } file_;
  std::unique_ptr<Checkpoint> checkpoint_;
};

// A back end's copy of the matrix that fuses `parts`.
struct Loaded {
  Loaded(Backend& backend, const std::vector<MatrixPart>& parts, Join join = Join::kStacked, Range inputs = {})
      : backend(backend),
        recipe(parts, join, inputs.count > 0 ? inputs : Range{0, parts[0].stored.inputs()}),
        arena(backend.allocate(recipe.shape().bytes() + (1 << 16))),
        loader(backend, arena, 1),
        matrix(loader.matrix(recipe)) {}
  ~Loaded() { backend.synchronize(); }

  // Multiplies the last `rows` rows of `x`. The result has a further row of NaN, so that stray writes show.
  [[nodiscard]] std::vector<float> times(const std::vector<Bf16>& x, int rows, Arithmetic arithmetic,
                                         bool in_round = false) const {
    const auto device_x = upload(backend, x);
    const auto out = upload(backend, std::vector<float>((rows + size_t{1}) * matrix.outputs, NAN));
    backend.linear({out.get(), matrix.outputs, device_x.get() + x.size() - size_t{1} * rows * matrix.inputs,
                    matrix.inputs, rows, matrix, Epilogue::kFloat, in_round, arithmetic});
    return out.read();
  }

  // The weights as the matmul sees them, by output.
  [[nodiscard]] Rows weights(Arithmetic arithmetic = Arithmetic::kBf16) const {
    const size_t inputs = matrix.inputs;
    const std::vector<Bf16> identity = identity_matrix(inputs);
    // As in a round, because int4's kernels for prefill rescale their totals, which rounds them.
    const std::vector<float> out = times(identity, matrix.inputs, arithmetic, arithmetic == Arithmetic::kBf16);
    Rows rows(matrix.outputs, std::vector<float>(inputs));
    for (size_t i = 0; i < inputs * matrix.outputs; ++i) rows[i % matrix.outputs][i / matrix.outputs] = out[i];
    return rows;
  }

  Backend& backend;
  MatrixRecipe recipe;
  Arena arena;
  Loader loader;
  Matrix matrix;
};

// Types in blocks of 32 get rows that fill no whole tile.
int inputs_for(const std::string& type, int wanted) {
  return type.ends_with("_K") || type.ends_with('S') ? wanted : wanted - 96;
}

// The dot product with activations that are rounded to int8 in groups of `group_size`, or not at all if that is 0.
double dot(const std::vector<float>& weights, const Bf16* x, size_t group_size = 0) {
  double sum = 0;
  float step = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (group_size > 0 && i % group_size == 0) {
      step = 0;
      for (size_t j = i; j < i + group_size; ++j) step = std::max(step, std::abs(to_float(x[j])) / 127);
    }
    sum += double{weights[i]} * (group_size > 0 ? std::nearbyint(to_float(x[i]) / step) * step : to_float(x[i]));
  }
  return sum;
}

constexpr double kTolerance = 3e-5;  // outputs are of order 1

void expect_matmul(const Loaded& loaded, const Rows& weights, const std::vector<Bf16>& x, int rows,
                   Arithmetic arithmetic) {
  const int outputs = loaded.matrix.outputs;
  const size_t inputs = loaded.matrix.inputs;
  const size_t group_size = arithmetic == Arithmetic::kBf16 ? 0 : arithmetic == Arithmetic::kInt8 ? 32 : inputs;
  const std::vector<float> out = loaded.times(x, rows, arithmetic);
  ASSERT_EQ(std::ranges::count_if(out, [](float value) { return !std::isnan(value); }), rows * outputs);
  for (int i = 0; i < rows * outputs; i += 1 + rows * outputs / 600 * 2) {
    ASSERT_NEAR(out[i], dot(weights[i % outputs], &x[x.size() - (rows - i / outputs) * inputs], group_size), kTolerance)
        << rows << " rows, arithmetic " << static_cast<int>(arithmetic) << ", element " << i;
  }
}

TEST_P(EveryBackend, GgmlWeightsAreExactInMatmulsLookupsAndCopies) {
  for (const std::string type : kTypes) {
    SCOPED_TRACE(type);
    const int inputs = inputs_for(type, 512);
    const Modules modules({{type, 136, inputs}});
    const Loaded loaded(backend(), modules.parts);
    EXPECT_TRUE(loaded.weights() == modules.values[0]);

    const std::vector<TokenId> tokens{0, 77, 135};
    const auto device_tokens = put(tokens);
    const auto out = put(std::vector<Bf16>(tokens.size() * inputs));
    backend().embed({out.get(), device_tokens.get(), 3, loaded.matrix});
    const std::vector<Bf16> embedded = out.read();
    std::vector<uint32_t> copied(inputs / 2);
    for (int row = 0; row < 3; ++row) {
      modules.parts[0].stored.copy_bf16({tokens[row], 1, 0, inputs / 2}, copied.data(), 1, 0);
      for (int input = 0; input < inputs; ++input) {
        const float wanted = to_float(to_bf16(modules.values[0][tokens[row]][input]));
        ASSERT_EQ(to_float(embedded[row * inputs + input]), wanted);
        ASSERT_EQ(to_float(Bf16{static_cast<uint16_t>(copied[input / 2] >> (input % 2 * 16))}), wanted);
      }
    }
  }
}

TEST(Ggml, TilesAreAtMostThreePercentLargerThanTheFile) {
  for (const std::string type : kTypes) {
    if (type == "Q3_K" || type == "IQ3_S") continue;  // these are widened at load
    const Modules modules({{type, 128, 256}});
    const int64_t in_file = 128 * modules.parts[0].stored.ggml()->row_bytes;
    EXPECT_LE(MatrixRecipe(modules.parts, Join::kStacked, {0, 256}).shape().bytes(), in_file * 103 / 100) << type;
  }
}

TEST(Ggml, ImpossibleShapesAndOrdersAreRefused) {
  const auto is_refused = [](const Module& module, const std::string& cause) {
    const StoredTensor tensor{
        "w.weight",       fixture_path("ggml"), 0, module.type, {module.outputs, module.inputs}, 0,
        module.row_order, module.column_order};
    const auto checkpoint = open_mapped_checkpoint({"test", std::vector{tensor}});
    EXPECT_THAT([&] { return StoredLinear(*checkpoint, "w", module.outputs, module.inputs); },
                ::testing::ThrowsMessage<Error>(::testing::HasSubstr(cause)));
  };
  is_refused({"Q4_K", 8, 384}, "blocks of Q4_K hold 256");
  for (const std::vector<int32_t>& order : {std::vector{0, 0}, {1, 2}, {-1, 1}, {0, 1, 2}}) {
    is_refused({"Q8_0", 8, 64, order}, "no permutation");
    is_refused({"Q8_0", 8, 64, {}, order}, "no permutation");
  }
}

TEST_P(EveryBackend, GgmlMatmulsLetANanSpoilItsOwnRowAlone) {
  constexpr int kInputs = 256;
  backend().allocate_workspace({.max_rows = 256, .max_inputs = kInputs});
  const Modules modules({{"Q4_K", 8, kInputs}});
  const Loaded loaded(backend(), modules.parts);
  for (const int rows : {9, 70}) {
    std::vector<Bf16> x = random_bf16(size_t{kInputs} * rows);
    x[5 * kInputs + 200] = kBf16Nan;
    for (const Arithmetic arithmetic : {Arithmetic::kBf16, Arithmetic::kInt8, Arithmetic::kInt8PerToken}) {
      const std::vector<float> out = loaded.times(x, rows, arithmetic);
      for (int i = 0; i < rows * 8; ++i) ASSERT_EQ(std::isnan(out[i]), i / 8 == 5) << rows << " rows, element " << i;
    }
  }
}

TEST_P(EveryBackend, GgmlMatmulsMatchTheReferenceAndIgnoreOtherRows) {
  constexpr int kOutputs = 392;
  backend().allocate_workspace({.max_rows = 256, .max_inputs = 1280});
  for (const std::string type : kTypes) {
    SCOPED_TRACE(type);
    const Modules modules({{type, kOutputs, inputs_for(type, 1280)}});
    const Loaded loaded(backend(), modules.parts);
    const std::vector<Bf16> x = random_bf16(size_t{200} * loaded.matrix.inputs);
    for (const Arithmetic arithmetic : {Arithmetic::kBf16, Arithmetic::kInt8}) {
      for (const int rows : {3, 16, 200}) expect_matmul(loaded, modules.values[0], x, rows, arithmetic);
      const std::vector<float> alone = loaded.times(x, 1, arithmetic, true);
      for (const int rows : {9, 17, 25, 33, 49, 65, 128}) {
        const std::vector<float> out = loaded.times(x, rows, arithmetic, true);
        EXPECT_TRUE(std::equal(alone.begin(), alone.begin() + kOutputs, out.begin() + (rows - 1) * kOutputs))
            << rows << " rows, arithmetic " << static_cast<int>(arithmetic);
      }
    }
  }
}

TEST_P(EveryBackend, GgmlPerTokenInt8RoundsWeightsToStepsOfTheirPeak) {
  backend().allocate_workspace({.max_rows = 256, .max_inputs = 512});
  for (const std::string type : kTypes) {
    SCOPED_TRACE(type);
    const Modules modules({{type, 136, inputs_for(type, 512)}});
    const Loaded loaded(backend(), modules.parts);
    const Rows rounded = loaded.weights(Arithmetic::kInt8PerToken);
    for (size_t output = 0; output < rounded.size(); ++output) {
      const std::vector<float>& exact = modules.values[0][output];
      const float peak = std::abs(std::ranges::max(exact, {}, [](float value) { return std::abs(value); }));
      for (size_t input = 0; input < exact.size(); ++input)
        ASSERT_NEAR(rounded[output][input], exact[input], peak / 127) << output << ", " << input;
    }
    expect_matmul(loaded, rounded, random_bf16(size_t{150} * loaded.matrix.inputs), 150, Arithmetic::kInt8PerToken);
  }
}

TEST_P(EveryBackend, GgmlPrefillFillsWholeWavesOfBlocks) {
  backend().allocate_workspace({.max_rows = 256, .max_inputs = 256});
  for (const std::string type : {"Q5_K", "Q6_K"}) {
    const Modules modules({{type, 8192, 256}});
    const Loaded loaded(backend(), modules.parts);
    const std::vector<Bf16> x = random_bf16(size_t{640} * 256);
    for (const Arithmetic arithmetic : {Arithmetic::kBf16, Arithmetic::kInt8})
      expect_matmul(loaded, modules.values[0], x, 640, arithmetic);
  }
}

TEST_P(EveryBackend, GgmlShardsAndReorderedTensorsKeepTheirValues) {
  backend().allocate_workspace({.max_rows = 256, .max_inputs = 1024});
  const std::vector<int32_t> in_128s{2, 0, 3, 1};
  const std::vector<int32_t> in_32s{0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15};
  for (const std::string type : {"Q4_0", "Q5_1", "Q4_K", "Q6_K", "F32"}) {
    for (const std::vector<int32_t>& columns : {std::vector<int32_t>{}, in_128s, in_32s}) {
      Modules modules({{type, 32, 512, in_32s, columns}});
      modules.parts[0].outputs = {8, 16};
      for (const Range inputs : {Range{128, 384}, Range{176, 176}}) {
        SCOPED_TRACE(concat(type, ", ", columns.size(), " runs, inputs from ", inputs.first));
        const Loaded loaded(backend(), modules.parts, Join::kStacked, inputs);
        if (inputs.first == 128 && columns != in_32s) {
          EXPECT_EQ(loaded.matrix.ordered_inputs, 0);
        }
        const Rows weights = loaded.weights();
        for (int output = 0; output < 16; ++output) {
          const auto first = modules.values[0][8 + output].begin() + inputs.first;
          ASSERT_EQ(weights[output], std::vector(first, first + inputs.count));
        }
      }
    }
  }
}

TEST_P(EveryBackend, GgmlPartsOfAFusedMatrixKeepTheirTypes) {
  constexpr int kInputs = 2048;
  constexpr int kRows = 5;
  backend().allocate_workspace({.max_rows = 256, .max_inputs = kInputs});
  const Modules modules({{"Q4_K", 72, kInputs},
                         {"Q4_K", 72, kInputs},
                         {"Q6_K", 264, kInputs},
                         {"F32", 8, kInputs},
                         {"Q4_0", 136, kInputs}});
  const Loaded loaded(backend(), modules.parts);
  EXPECT_EQ(loaded.matrix.part_count, 4);
  Rows weights;
  for (const Rows& part : modules.values) weights.insert(weights.end(), part.begin(), part.end());
  const std::vector<Bf16> x = random_bf16(size_t{kRows} * kInputs);
  expect_matmul(loaded, weights, x, kRows, Arithmetic::kBf16);

  const auto device_x = put(x);
  for (const int outputs : {152, loaded.matrix.outputs}) {
    const int size = kRows * outputs;
    const auto out = put(std::vector<Bf16>(size_t{PartialSums::kMost} * size, kBf16Nan));
    const int count =
        backend()
            .linear({out.get(), outputs, device_x.get(), kInputs, kRows, loaded.matrix.first_outputs(outputs),
                     Epilogue::kBf16, true, Arithmetic::kBf16, size, /*may_fuse=*/true})
            .count;
    const std::vector<Bf16> terms = out.read();
    ASSERT_EQ(std::ranges::count_if(terms, [](Bf16 term) { return !std::isnan(to_float(term)); }), count * size);
    for (int i = 0; i < size; i += 3) {
      double sum = 0;
      double magnitude = 0;
      for (int term = 0; term < count; ++term) {
        sum += to_float(terms[term * size + i]);
        magnitude += std::abs(to_float(terms[term * size + i]));
      }
      ASSERT_NEAR(sum, dot(weights[i % outputs], &x[i / outputs * kInputs]), kTolerance + magnitude * kBf16Rounding);
    }
  }
}

TEST_P(EveryBackend, GgmlGateAndUpMayDifferInType) {
  constexpr int kOutputs = 136;
  constexpr int kInputs = 512;
  for (const auto& [gate, up] : {std::pair{"Q4_K", "Q4_K"}, {"IQ4_XS", "Q5_K"}, {"Q4_0", "F32"}, {"F32", "Q8_0"}}) {
    const Modules modules({{gate, kOutputs, kInputs}, {up, kOutputs, kInputs}});
    const Loaded loaded(backend(), modules.parts, Join::kInterleaved);
    for (const int rows : {5, 139}) {
      const std::vector<Bf16> x = random_bf16(size_t{kInputs} * rows);
      const auto device_x = put(x);
      const auto device_out = put(std::vector<Bf16>(size_t{kOutputs} * rows, kBf16Nan));
      backend().linear(
          {device_out.get(), kOutputs, device_x.get(), kInputs, rows, loaded.matrix, Epilogue::kGatedSilu});
      const std::vector<Bf16> out = device_out.read();
      for (int i = 0; i < rows * kOutputs; i += 7) {
        const double gated = dot(modules.values[0][i % kOutputs], &x[i / kOutputs * kInputs]);
        const double wanted = silu(gated) * dot(modules.values[1][i % kOutputs], &x[i / kOutputs * kInputs]);
        // One projection passes through bf16. SiLU at most doubles that error, for gates as small as these.
        ASSERT_NEAR(to_float(out[i]), wanted, kTolerance + 3 * kBf16Rounding * std::abs(wanted))
            << gate << " " << up << ", element " << i;
      }
    }
  }
}

TEST_P(EveryBackend, ExpertsGateAndUpOfDifferentTypesAreWidenedToOne) {
  constexpr int kOutputs = 8;
  constexpr int kInputs = 256;
  backend().allocate_workspace({.max_rows = kInputs, .max_inputs = 2 * kInputs});
  for (const auto& [gate, up, bits] : {std::tuple{"Q4_K", "Q5_K", 5},
                                       {"Q6_K", "Q3_K", 6},
                                       {"Q3_K", "IQ3_S", 6},
                                       {"Q4_0", "Q5_0", 5},
                                       {"Q5_1", "Q4_1", 5},
                                       {"IQ4_NL", "Q8_0", 8},
                                       {"Q8_0", "Q5_0", 8},
                                       {"IQ4_XS", "Q6_K", 12},
                                       {"Q4_K", "Q6_K", 12},
                                       {"Q5_K", "IQ4_XS", 12},
                                       {"Q3_K", "Q4_K", 12},
                                       {"Q4_0", "IQ4_NL", 16},
                                       {"F32", "Q4_K", 16}}) {
    const Modules modules({{gate, kOutputs, kInputs}, {up, kOutputs, kInputs}});
    Arena arena(backend().allocate(1 << 20));
    Loader loader(backend(), arena, 1);
    Loaded second(backend(), modules.parts);
    second.matrix = matrix_of_expert(
        loader.stack({modules.parts, modules.parts}, Join::kInterleaved, {0, kInputs}, Codec::kBf16), 1);
    EXPECT_EQ(second.matrix.format.bits() * second.matrix.tiled_inputs() / kInputs, bits) << gate << " " << up;
    const Rows found = second.weights();
    for (int i = 0; i < 2 * kOutputs * kInputs; ++i) {
      const float wanted = modules.values[i / kInputs % 2][i / kInputs / 2][i % kInputs];
      ASSERT_EQ(found[i / kInputs][i % kInputs], bits == 16 ? to_float(to_bf16(wanted)) : wanted) << gate << " " << up;
    }
  }
}

// A router of zeros sends every row to both experts, in order. Each row's outputs must be the dense matmul's.
TEST_P(EveryBackend, ExpertsRunInEveryGgmlType) {
  constexpr int kSize = 256;
  backend().allocate_workspace({.max_rows = 140, .max_inputs = 2 * kSize});
  std::vector<std::pair<const char*, const char*>> types{{"Q4_K", "Q6_K"}};
  for (const char* type : kTypes) types.emplace_back(type, type);
  for (const auto& [type, up_type] : types) {
    const Module gate{type, kSize, kSize};
    const Module up{up_type, kSize, kSize};
    const Modules modules({gate, up, gate, up});
    const std::vector<MatrixPart>& parts = modules.parts;
    Arena arena(backend().allocate(4 << 20));
    Loader loader(backend(), arena, 1);
    ExpertsArgs args{.rows = 140, .router = {loader.zeros<Bf16>(size_t{2} * kSize), 2, 2}};
    const size_t size = size_t{2} * args.rows * kSize;
    const auto activated = put(std::vector(size, kBf16Nan));
    const auto out = put(std::vector(size, kBf16Nan));
    const auto dense = put(std::vector(size, kBf16Nan));
    args.routed = {
        args.router_x = loader.array(random_bf16(size / 2)),
        loader.stack({{parts[0], parts[1]}, {parts[2], parts[3]}}, Join::kInterleaved, {0, kSize}, Codec::kBf16),
        loader.stack({{parts[2]}, {parts[0]}}, Join::kStacked, {0, kSize}, Codec::kBf16), activated.get(), out.get()};
    args.weights = arena.take<ExpertWeights>(args.rows);
    args.workspace = arena.take<std::byte>(args.workspace_bytes());
    args.counters = loader.zeros<uint32_t>(args.counter_count());
    const auto expect_dense = [&](const DeviceArray<Bf16>& found, const Matrix& first, const Bf16* x, bool by_pair) {
      for (int expert = 0; expert < 2; ++expert) {
        backend().linear({dense.get() + expert * kSize, 2 * kSize, by_pair ? x + expert * kSize : x,
                          by_pair ? 2 * kSize : kSize, args.rows, matrix_of_expert(first, expert),
                          by_pair ? Epilogue::kBf16 : args.activation, false, args.arithmetic});
      }
      const std::vector<Bf16> got = found.read();
      const std::vector<Bf16> wanted = dense.read();
      double errors = 0;
      double squares = 0;
      for (int i = 0; i < 2 * args.rows * kSize; ++i) {
        errors += std::pow(to_float(got[i]) - to_float(wanted[i]), 2);
        squares += std::pow(to_float(wanted[i]), 2);
      }
      EXPECT_LT(std::sqrt(errors / squares), kBf16Rounding / 4) << type << ", " << args.rows << " rows";
    };
    for (const auto& [rows, arithmetic] :
         {std::pair{19, Arithmetic::kBf16}, {140, Arithmetic::kBf16}, {44, Arithmetic::kInt8}}) {
      args.rows = rows;
      args.arithmetic = arithmetic;
      backend().experts(args);
      expect_dense(activated, args.routed.gate_up, args.routed.x, false);
      expect_dense(out, args.routed.down, activated.get(), true);
    }
  }
}

}  // namespace
}  // namespace ampflash::testing
