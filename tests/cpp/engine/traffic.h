// Requests and cache shapes for tests on the SimulatedEngine.
#pragma once

#include <gtest/gtest.h>

#include "simulated_engine.h"
#include "tokens.h"

namespace ampflash {

// Random traffic for a very small KV cache: conversation turns, retries, unrelated prompts, bursts and disconnects.
class RandomTraffic {
 public:
  explicit RandomTraffic(uint32_t seed, bool has_state = false, const std::optional<DiskCacheSpec>& disk = {})
      : random_(seed), has_bursts_(seed % 3 != 1), has_state_(has_state), engine(random_setup(seed, disk)) {}

  // Changes the requests, but not the cache's layout.
  void reseed(uint32_t seed) { random_.seed(seed); }

  void run(int requests) {
    for (int steps = 0; sent_ < requests && !::testing::Test::HasFailure(); ++steps) {
      ASSERT_LT(steps, 1'000'000) << "no progress";
      if (engine.open() == 0 || (engine.open() < 8 && between(0, 15) == 0)) sent_ = engine.submit(next_request()) + 1;
      for (int burst = has_bursts_ && engine.open() < 4 ? between(-60, 5) : 0; burst > 0; --burst)
        sent_ = engine.submit(next_request()) + 1;
      if (between(0, 100) == 0) engine.cancel(recent_id());
      engine.step();
    }
    engine.finish_all();
    EXPECT_EQ(engine.scheduler().cache_usage(), 0);
  }

 private:
  static constexpr int kMaxLength = 1200;

  int between(int low, int high) { return std::uniform_int_distribution(low, high)(random_); }
  RequestId recent_id() { return std::max<RequestId>(0, sent_ - between(1, 6)); }

  SimulatedSetup random_setup(uint32_t seed, const std::optional<DiskCacheSpec>& disk) {
    const int window = between(1, 130);
    std::vector layers{hashing_layer(2, 0)};
    if (seed % 5 != 0) {
      layers.insert(layers.end(), {hashing_layer(2, window), hashing_layer(3, window), hashing_layer(3, window),
                                   hashing_layer(1, between(131, 200))});
    }
    if (has_state_) {
      layers.resize(std::min<size_t>(layers.size(), 2));
      const int states = between(1, 7);
      layers.insert(layers.begin(), states, hashing_state(between(1, 200)));
    }
    return {.layers = layers,
            .limits = {between(1, 6), between(40, 400), between(1, 40), std::clamp(between(-3, 24), 1, 20)},
            .max_length = kMaxLength,
            .spare_blocks = std::max(0, between(-10, 30)),
            .host_blocks = std::max(0, between(-15, 40)),
            .prefix_caching = seed % 7 != 0 || disk,
            .refuses = seed % 2 == 0,
            .sits_out = seed % 4 == 1,
            .seed = seed,
            .disk = disk};
  }

  Request next_request() {
    Request request{.max_tokens = between(0, 1) == 0 ? kMaxLength : between(1, 150),
                    .cache_salt = between(0, 9) == 0 ? "other" : ""};
    Tokens& prompt = request.prompt;
    if (sent_ > 0 && between(0, 3) > 0) prompt = engine.record(recent_id()).tokens;
    if (between(0, 1) == 0) prompt.resize(std::max(0, static_cast<int>(prompt.size()) - between(0, 200)));
    for (int more = std::max(prompt.empty() ? 1 : 0, between(-50, between(0, 3) == 0 ? 900 : 100)); more > 0; --more)
      prompt.push_back(between(0, 999));
    prompt.resize(std::min<size_t>(prompt.size(), kMaxLength - 1));
    for (int hints = between(0, 3); hints > 0; --hints) request.resume_points.push_back(between(-5, kMaxLength));
    // Replies without a limit get no stop tokens either, since only long replies cause preemptions.
    for (int stops = request.max_tokens < kMaxLength ? between(-10, 20) : 0; stops > 0; --stops)
      request.stop_tokens.push_back(between(0, 999));
    if (sent_ % 3 == 0) request.prompt_logprobs = 0;
    if (sent_ % 2 == 0) request.first_scored = 150;
    return request;
  }

  std::mt19937 random_;
  bool has_bursts_;
  bool has_state_;
  RequestId sent_ = 0;

 public:
  SimulatedEngine engine;
};

// The KV cache of Gemma-4-31B and z-lab's drafter on one 3090. Its three groups of layers have pages of 32, 464 and
// 1,600 tokens. 163 host blocks correspond to 4 GiB.
inline SimulatedSetup rtx_3090(int max_length = 58'000, int host_blocks = 163) {
  std::vector layers(10, hashing_layer(15, 1024));
  layers.insert(layers.end(), {hashing_layer(10, 0), hashing_layer(3, 2048)});
  return {.layers = layers, .limits = {32, 2048, 128, 16}, .max_length = max_length, .host_blocks = host_blocks};
}

inline Tokens text(int length, uint32_t seed) {
  std::mt19937 random(seed);
  Tokens tokens(length);
  for (TokenId& token : tokens) token = static_cast<TokenId>(random() % 1000);
  return tokens;
}

inline Request ask(Tokens prompt, int max_tokens, std::vector<int> resume_points = {}) {
  return {.prompt = std::move(prompt), .max_tokens = max_tokens, .resume_points = std::move(resume_points)};
}

}  // namespace ampflash
