// Times the four matmuls of a Gemma-4-31B sliding-window layer in a CUDA graph, and compares that with the time to read
// their weights. The runs cycle through several copies of the weights, so that none is in L2. sections/matmul.py parses
// the printed table. With the argument `ggml`, it times the types of GGUF files instead of those of safetensors.
#include <cstdio>
#include <span>
#include <string>
#include <vector>

#include "backend/cuda_backend.h"
#include "timing.h"
#include "weights/ggml_types.h"
#include "weights/loader.h"

namespace ampflash {
namespace {

struct Matmul {
  const char* name;
  int outputs;
  int inputs;
  Epilogue epilogue;
};

constexpr std::array kMatmuls{Matmul{"qkv", 16384, 5376, Epilogue::kBf16}, Matmul{"o", 5376, 8192, Epilogue::kBf16},
                              Matmul{"gate_up", 43008, 5376, Epilogue::kGatedGelu},
                              Matmul{"down", 5376, 21504, Epilogue::kBf16}};

struct Sweep {
  const char* name;
  Arithmetic arithmetic;
  std::vector<int> rows;
};

constexpr int kCopies = 8;
constexpr int kMostRows = 2048;
constexpr int kMostInputs = 21504;
constexpr size_t kArenaBytes = 10UL << 30;

void time_format(Backend& backend, const char* name, const std::optional<Quantization>& quantization,
                 std::span<const Sweep> sweeps, double bandwidth) {
  Arena arena(backend.allocate(kArenaBytes));
  Loader loader(backend, arena, available_cores());
  const auto checkpoint = make_random_checkpoint({.quantization = quantization});
  const auto load = [&](const char* module, int outputs, int inputs) {
    return loader.matrix({{{{*checkpoint, module, outputs, inputs}, {0, outputs}}}, Join::kStacked, {0, inputs}});
  };
  const auto* x =
      reinterpret_cast<const Bf16*>(load("inputs", kMostRows, kMostInputs).tiles);  // any random bf16 will do
  // For one of ggml's types, the bytes of random bf16 weights stand in for its tiles.
  const GgmlType* ggml = quantization ? nullptr : find_ggml_type(name);
  const std::byte* random_bytes = ggml != nullptr ? load("bytes", 32768, 4096).tiles : nullptr;
  const auto make = [&](const Matmul& matmul) {
    if (ggml == nullptr) return load("layers.0", matmul.outputs, matmul.inputs);
    Matrix matrix{nullptr, matmul.outputs, matmul.inputs, {.codec = Codec::kGgml, .ggml = ggml->format}};
    auto* tiles = arena.take<std::byte>(matrix.bytes());
    backend.copy(tiles, random_bytes, matrix.bytes());
    matrix.tiles = tiles;
    return matrix;
  };
  Bf16* out = arena.take<Bf16>(size_t{kMostRows} * 43008);
  std::vector<std::array<Matrix, kCopies>> weights(kMatmuls.size());
  double bytes = 0;
  for (size_t index = 0; index < kMatmuls.size(); ++index) {
    for (Matrix& matrix : weights[index]) matrix = make(kMatmuls[index]);
    // For ggml's types, the file's bytes count, not the slightly larger tiles.
    const Matrix& matrix = weights[index][0];
    bytes += ggml != nullptr ? 1.0 * matrix.outputs * matrix.inputs / ggml->block_inputs() * ggml->block_bytes
                             : static_cast<double>(matrix.bytes());
  }
  for (const Sweep& sweep : sweeps) {
    for (const int rows : sweep.rows) {
      std::printf("| %s | %s | %d | %.0f |", name, sweep.name, rows, bytes / bandwidth);
      const bool in_round = rows <= kMaxLogitRows;
      // Prefill is compute-bound, so weights in L2 do not distort its time, and one copy is enough.
      const int copies = in_round ? kCopies : 1;
      double total = 0;
      for (size_t index = 0; index < kMatmuls.size(); ++index) {
        const auto body = [&] {
          for (const Matrix& matrix : std::span(weights[index]).first(copies)) {
            backend.linear({out, matrix.outputs, x, matrix.inputs, rows, matrix, kMatmuls[index].epilogue, in_round,
                            sweep.arithmetic, int64_t{rows} * matrix.outputs});
          }
        };
        const double time = replayed_time_of(backend, body) / copies;
        std::printf(" %.1f |", time);
        total += time;
      }
      std::printf(" %.1f |\n", total);
    }
  }
}

void run(bool ggml_types) {
  Team team(1);
  CudaBackend backend({.stream = make_stream(0), .team = &team});
  backend.allocate_workspace({.max_rows = kMostRows, .max_inputs = kMostInputs});
  const double bandwidth = copied_bytes_per_microsecond(backend);
  std::printf(
      "%s copies at %.0f GB/s, reads and writes together. Microseconds:\n\n| Weights | Arithmetic | Rows | Reading "
      "them |",
      cards()[0].name.c_str(), bandwidth / 1000);
  for (const Matmul& matmul : kMatmuls) std::printf(" %s |", matmul.name);
  std::printf(" All four |\n|---|---|---|---|---|---|---|---|---|\n");
  const auto time = [&](const char* name, const std::optional<Quantization>& quantization,
                        std::span<const Sweep> sweeps) { time_format(backend, name, quantization, sweeps, bandwidth); };
  const std::vector<Sweep> few{{"bf16", Arithmetic::kBf16, {1, 16, 32, kMostRows}}};
  if (ggml_types) {
    const std::vector<Sweep> each{
        few[0], {"int8", Arithmetic::kInt8, few[0].rows}, {"int8_per_token", Arithmetic::kInt8PerToken, {kMostRows}}};
    time("Q4_0", Quantization{Packing::kCompressedTensors, {Codec::kInt4, 32}}, each);
    for (const char* type : {"Q4_K", "Q5_K", "Q6_K", "IQ4_XS"}) time(type, std::nullopt, each);
    for (const char* type : {"Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"}) time(type, std::nullopt, few);
    return;
  }
  const std::vector<int> all_rows{1, 16, 24, 32, 48, 64, 128, 512, kMostRows};
  const std::vector<Sweep> sweeps{{"bf16", Arithmetic::kBf16, all_rows},
                                  {"fp16", Arithmetic::kFp16, all_rows},
                                  {"int8", Arithmetic::kInt8, all_rows},
                                  {"int8_per_token", Arithmetic::kInt8PerToken, {512, kMostRows}}};
  time("int4, group 128", Quantization{Packing::kGptq, {Codec::kInt4, 128}}, sweeps);
  time("int4, group 32, zeros", Quantization{Packing::kCompressedTensors, {Codec::kInt4, 32, false}}, sweeps);
  time("int4, group 128, act-order", Quantization{Packing::kGptq, {Codec::kInt4, 128, true, true}}, few);
  time("FP8", Quantization{Packing::kCompressedTensors, {Codec::kFp8}}, few);
  time("bf16", std::nullopt, std::span(sweeps).first(1));
}

}  // namespace
}  // namespace ampflash

int main(int count, char** arguments) try {
  ampflash::run(count > 1 && std::string(arguments[1]) == "ggml");
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
