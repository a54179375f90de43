#include "runtime/model_runner.h"

#include <gtest/gtest.h>

#include <list>
#include <numeric>
#include <utility>

#include "runtime/stepper.h"

namespace ampflash {
namespace {

constexpr int kVocabSize = 512;
constexpr int kMaxLength = 256;

EngineSpec small_model() {
  const LayerSpec full{.heads = 2, .kv_heads = 1, .head_dim = 64, .rope_frequencies = std::vector(32, 0.1F)};
  LayerSpec sliding = full;
  sliding.window = 8;
  return {.target = {.decoder = {.family = Family::kGemma4,
                                 .hidden_size = 128,
                                 .intermediate_size = 128,
                                 .norm_epsilon = 1e-6F,
                                 .layers = {sliding, full}},
                     .vocab_size = kVocabSize,
                     .max_positions = kMaxLength},
          .placement = {.devices = {kCpuDevice}, .threads = 1},
          .memory = {.cache_bytes = 4 << 20},
          .max_num_seqs = 4,
          .max_num_batched_tokens = 128};
}

// Makes the model like Gemma-4 E2B: it has per-layer embeddings, and its last layer shares an earlier layer's KV cache.
EngineSpec with_shared_keys(EngineSpec spec) {
  DecoderSpec& decoder = spec.target.decoder;
  decoder.layer_input_size = 32;
  decoder.layers.push_back(decoder.layers[0]);
  std::get<LayerSpec>(decoder.layers.back()).keys_from = 0;
  return spec;
}

Request counting_from(int first, int length) {
  Request request{.prompt = std::vector<TokenId>(length), .max_tokens = 10};
  std::iota(request.prompt.begin(), request.prompt.end(), first);
  return request;
}

// Prefills prompts of these lengths in one step, and returns each one's first token.
std::vector<Sampled> prefill_together(const EngineSpec& spec, const std::vector<int>& lengths,
                                      std::vector<RoundInput> inputs = {}, const RuleLists& lists = {}) {
  Stepper stepper(spec);
  PageCache cache(stepper.planned().layout, stepper.plan());
  std::list<Sequence> sequences;
  Step step{Step::Kind::kPrefill};
  for (const int length : lengths) {
    Sequence& sequence = sequences.emplace_back(counting_from(length, length), kVocabSize, kMaxLength);
    sequence.pages = cache.resume({});
    cache.grow(sequence.pages, length);
    step.entries.push_back({&sequence, length});
  }
  inputs.resize(lengths.size());
  const std::span<const Sampled> choices = stepper.first_runner().prefill(step, inputs, lists).choices;
  return {choices.begin(), choices.end()};
}

TEST(ModelRunner, PromptsInOneStepGetTheLogitsThatTheyGetAlone) {
  const std::vector<int> lengths{1, 2, 40, 33};
  for (const EngineSpec& spec : {small_model(), with_shared_keys(small_model())}) {
    const std::vector<Sampled> together = prefill_together(spec, lengths);
    for (size_t index = 0; index < lengths.size(); ++index)
      EXPECT_EQ(together[index].logit, prefill_together(spec, {lengths[index]})[0].logit) << lengths[index];
    EXPECT_NE(together[2].logit, together[3].logit);
  }
}

TEST(ModelRunner, PromptsInOneStepKeepTheirOwnMasks) {
  // Mask m allows only token 10 + m. The second prompt's early mask overrides its other one, and the third has none.
  RuleLists lists{.masks = std::vector<uint32_t>(size_t{4} * mask_words(kVocabSize))};
  for (int64_t mask = 0; mask < 4; ++mask) lists.masks[mask * mask_words(kVocabSize)] = 1U << (10 + mask);
  const std::vector<RoundInput> inputs{{.settings = {.mask = 0}},
                                       {.settings = {.mask = 1}, .early_mask = 2, .early_end = 1},
                                       {},
                                       {.settings = {.mask = 3}}};
  const std::vector<Sampled> choices = prefill_together(small_model(), {5, 6, 7, 8}, inputs, lists);
  EXPECT_EQ(choices[0].token, 10);
  EXPECT_EQ(choices[1].token, 12);
  EXPECT_EQ(choices[2].token, prefill_together(small_model(), {7})[0].token);
  EXPECT_EQ(choices[3].token, 13);
}

// What one rank sends to the others.
struct Traffic {
  int sums = 0;
  size_t summed_bytes = 0;
  int gathers = 0;
  size_t gathered_bytes = 0;
};

class CountingCollective final : public Collective {
 public:
  CountingCollective(std::unique_ptr<Collective> inner, Traffic& traffic)
      : inner_(std::move(inner)), traffic_(traffic) {}

  void all_reduce(Bf16* data, int64_t size, bool row_invariant) override {
    ++traffic_.sums;
    traffic_.summed_bytes += size * sizeof(Bf16);
    inner_->all_reduce(data, size, row_invariant);
  }
  void all_gather(void* parts, size_t part_bytes) override {
    ++traffic_.gathers;
    traffic_.gathered_bytes += part_bytes;
    inner_->all_gather(parts, part_bytes);
  }
  [[nodiscard]] bool overlaps() const override { return inner_->overlaps(); }

 private:
  std::unique_ptr<Collective> inner_;
  Traffic& traffic_;
};

// What two ranks exchange in a request's first three steps: prefill chunks of 128 and 72 tokens, then decoding.
std::array<Traffic, 3> traffic_of(Request request) {
  EngineSpec spec = small_model();
  spec.placement = {.devices = {kCpuDevice, kCpuDevice}, .use_graphs = false, .threads = 2};
  Traffic traffic;
  Stepper stepper(spec);
  Rank& rank = stepper.first_runner().prefill_pass(1, 1, 1).rank;
  rank.collective = std::make_unique<CountingCollective>(std::move(rank.collective), traffic);
  request.queue_ahead = false;
  stepper.add(std::move(request));
  std::array<Traffic, 3> steps;
  for (Traffic& step : steps) {
    stepper.step();
    step = std::exchange(traffic, {});
  }
  return steps;
}

constexpr size_t kRowBytes = 128 * sizeof(Bf16);

// The embedding and every sublayer end with an all-reduce, so the all-reduced bytes show how many tokens ran each
// layer.
TEST(ModelRunner, PrefillRunsTheLastLayerOnlyForTheRowThatGetsLogits) {
  const auto [first, last, round] = traffic_of(counting_from(0, 200));
  EXPECT_EQ(first.summed_bytes, kRowBytes * 3 * 128);
  EXPECT_EQ(first.gathers, 0);
  EXPECT_EQ(last.summed_bytes, kRowBytes * (3 * 72 + 2));
}

TEST(ModelRunner, ARoundSendsItsSumsAndAShortlistAndLogitsOnlyIfItMust) {
  static_assert(sizeof(Shortlist) == 1204, "docs/contributing/architecture.md gives this size");
  Request request = counting_from(0, 200);
  request.temperature = 1;
  request.top_p = 0.95F;
  for (const int top_k : {64, 0}) {
    request.top_k = top_k;
    const Traffic round = traffic_of(request)[2];
    EXPECT_EQ(round.sums, 1 + 2 * 2);
    EXPECT_EQ(round.summed_bytes, round.sums * kRowBytes);
    EXPECT_EQ(round.gathers, top_k > 0 ? 1 : 2);
    EXPECT_EQ(round.gathered_bytes, sizeof(Shortlist) + (top_k > 0 ? 0 : kVocabSize / 2 * sizeof(float)));
  }
}

}  // namespace
}  // namespace ampflash
