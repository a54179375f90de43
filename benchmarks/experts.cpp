// Times one layer's routed experts in a CUDA graph: routing, and both grouped matmuls. The rows are random, so they
// spread over the experts uniformly. Calls cycle through several layers, so that no weights are in L2.
// sections/expert_matmul.py parses the printed table.
#include <cstdio>
#include <numeric>
#include <random>

#include "backend/cuda_backend.h"
#include "timing.h"
#include "weights/loader.h"

namespace ampflash {
namespace {

struct Model {
  const char* name;
  int hidden;
  int width;
  int experts;
  int shared_width;
  Epilogue activation;
};

constexpr std::array kModels{Model{"26B", 2816, 704, 128, 2112, Epilogue::kGatedGelu},
                             Model{"35B", 2048, 512, 256, 512, Epilogue::kGatedSilu}};
constexpr int kChosen = 8;
constexpr int kLayers = 3;
constexpr int kCalls = 12;
constexpr int kMostRows = 2048;
constexpr size_t kArenaBytes = 3UL << 30;

class Layers {
 public:
  Layers(Backend& backend, const Model& model, const Quantization& quantization)
      : backend_(backend),
        arena_(backend.allocate(kArenaBytes), kArenaBytes),
        loader_(backend, arena_, available_cores()),
        checkpoint_(make_random_checkpoint({.quantization = quantization})),
        model_(model),
        distinct_(arena_.take<int32_t>(kCalls)) {
    std::mt19937 random(model.hidden);
    std::vector<Bf16> x(size_t{kMostRows} * model.hidden);
    for (Bf16& value : x) value = to_bf16(std::uniform_real_distribution(-1.0F, 1.0F)(random));
    const size_t pairs = size_t{kMostRows} * kChosen;
    const GatedMlp routed{.x = loader_.array(x),
                          .activated = arena_.take<Bf16>(pairs * model.width),
                          .out = arena_.take<Bf16>(pairs * model.hidden)};
    const GatedMlp shared{.x = routed.x,
                          .activated = arena_.take<Bf16>(size_t{kMostRows} * model.shared_width),
                          .out = arena_.take<Bf16>(x.size())};
    for (int layer = 0; layer < kLayers; ++layer) {
      const StoredLinear router(*checkpoint_, concat("router.", layer), model.experts, model.hidden);
      ExpertsArgs args{.rows = kMostRows,
                       .router = {loader_.bf16_rows({&router, 1}), model.experts, kChosen},
                       .routed = with_weights(routed, model.experts, model.width),
                       .shared = with_weights(shared, 1, model.shared_width),
                       .activation = model.activation,
                       .weights = arena_.take<ExpertWeights>(kMostRows)};
      args.workspace = arena_.take<std::byte>(args.workspace_bytes());
      args.counters = loader_.zeros<uint32_t>(args.counter_count());
      layers_.push_back(args);
    }
  }

  double microseconds(int rows, Arithmetic arithmetic, bool with_shared) {
    const auto calls = [&] {
      for (int call = 0; call < kCalls; ++call) {
        ExpertsArgs args = layers_[call % kLayers];
        args.rows = rows;
        args.arithmetic = arithmetic;
        args.router_x = args.routed.x += int64_t{call * rows % kMostRows} * model_.hidden;
        if (!with_shared) args.shared.x = nullptr;
        args.distinct = distinct_ + call;
        backend_.experts(args);
      }
    };
    return replayed_time_of(backend_, calls) / kCalls;
  }

  // The mean over the calls that were timed last.
  [[nodiscard]] double distinct_experts() const {
    std::array<int32_t, kCalls> counts{};
    backend_.copy(counts.data(), distinct_, sizeof(counts));
    backend_.synchronize();
    return std::reduce(counts.begin(), counts.end(), 0.0) / kCalls;
  }

  [[nodiscard]] double expert_bytes() const {
    return static_cast<double>(layers_[0].routed.gate_up.bytes() + layers_[0].routed.down.bytes());
  }

 private:
  GatedMlp with_weights(GatedMlp mlp, size_t count, int width) {
    const auto stack = [&](int outputs, int inputs) {
      const MatrixPart part{{*checkpoint_, "layers.0", outputs, inputs}, {0, outputs}};
      return loader_.stack({count, {part}}, Join::kStacked, {0, inputs}, Codec::kBf16);
    };
    mlp.gate_up = stack(2 * width, model_.hidden);
    mlp.down = stack(model_.hidden, width);
    return mlp;
  }

  Backend& backend_;
  Arena arena_;
  Loader loader_;
  std::unique_ptr<Checkpoint> checkpoint_;
  const Model& model_;
  int32_t* distinct_;
  std::vector<ExpertsArgs> layers_;
};

void time_model(Backend& backend, const Model& model, int group_size, double bandwidth) {
  Layers layers(backend, model, {Packing::kCompressedTensors, {Codec::kInt4, group_size}});
  const auto print = [&](int rows, const char* name, Arithmetic arithmetic) {
    const double time = layers.microseconds(rows, arithmetic, false);
    const double distinct = layers.distinct_experts();
    std::printf("| %s | %d | %s | %d | %.1f | %.1f | %.1f |", model.name, group_size, name, rows, distinct,
                distinct * layers.expert_bytes() / bandwidth, time);
    if (rows <= kMaxLogitRows) std::printf(" %.1f |", layers.microseconds(rows, arithmetic, true));
    std::printf("\n");
  };
  for (const int rows : {1, 4, 16, 32, kMaxLogitRows, kMostRows}) print(rows, "bf16", Arithmetic::kBf16);
  print(kMostRows, "fp16", Arithmetic::kFp16);
  print(kMostRows, "int8", Arithmetic::kInt8);
}

void run() {
  Team team(1);
  CudaBackend backend({.stream = make_stream(0), .team = &team});
  const double bandwidth = copied_bytes_per_microsecond(backend);
  std::printf(
      "%s copies at %.0f GB/s, reads and writes together. Microseconds:\n\n| Model | Group | Arithmetic | Rows | "
      "Distinct experts | Reading them | Routed experts | With the shared one |\n|---|---|---|---|---|---|---|---|\n",
      cards()[0].name.c_str(), bandwidth / 1000);
  for (const Model& model : kModels) {
    for (const int group_size : {128, 32}) time_model(backend, model, group_size, bandwidth);
  }
}

}  // namespace
}  // namespace ampflash

int main() try { ampflash::run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
