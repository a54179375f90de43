// Runs a small Llama with random weights on the CPU, with and without speculation.
#include <ampflash/engine.h>

#include <cmath>
#include <iostream>

using namespace ampflash;

namespace {

TargetSpec small_llama() {
  LayerSpec layer{.heads = 4, .kv_heads = 2, .head_dim = 64, .score_scale = 0.125F};
  for (int pair = 0; pair < layer.head_dim / 2; ++pair) {
    layer.rope_frequencies.push_back(static_cast<float>(std::pow(10000, -2.0 * pair / layer.head_dim)));
  }
  return {
      .checkpoint = {.source = "the example"},  // real weights are listed in .tensors, by file and offset
      .decoder = {.family = Family::kLlama,
                  .prefix = "model.",
                  .hidden_size = 256,
                  .intermediate_size = 512,
                  .norm_epsilon = 1e-6F,
                  .layers = {layer, layer}},
      .vocab_size = 1024,
      .tied_head = false,
      .max_positions = 512,
  };
}

std::vector<TokenId> generate(const DrafterSpec& drafter) {
  Engine engine({
      .target = small_llama(),
      .drafter = drafter,
      .placement = {.devices = {kCpuDevice}},  // {0} is the first card
      .memory = {.cache_bytes = 16 << 20},
      .max_num_seqs = 4,
      .max_num_batched_tokens = 256,
  });
  engine.submit({.id = 1, .prompt = {5, 6, 7, 5, 6}, .max_tokens = 12, .temperature = 1, .seed = 7});

  std::vector<TokenId> reply;
  while (true) {
    for (const Event& event : engine.drain(std::chrono::seconds(1))) {
      if (event.finish == Finish::kError) throw Error(event.error);
      for (const Token& token : event.tokens) reply.push_back(token.id);
      if (event.finish != Finish::kNotYet) return reply;
    }
  }
}

}  // namespace

int main() try {
  const std::vector<TokenId> plain = generate({});
  const std::vector<TokenId> drafted = generate(PromptLookupSpec{.depth = 4, .min_match = 1, .max_match = 3});
  std::cout << plain.size() << " tokens:";
  for (const TokenId token : plain) std::cout << ' ' << token;
  std::cout << "\nwith prompt lookup: " << (drafted == plain ? "the same" : "others") << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
