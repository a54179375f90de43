#include "runtime/checked_spec.h"

#include <algorithm>

#include "core/errors.h"

namespace ampflash {
namespace {

// When the KV cache is nearly full, prefill chunks may shrink to this many tokens. Such chunks are still efficient,
// since about 20 tokens already keep an RTX 3090's tensor cores busy.
constexpr int kMinChunk = 128;
// The most tokens in a prefill chunk. Longer chunks are no faster, and their activations would take memory from the KV
// cache.
constexpr int kMaxChunk = 2048;

EngineSpec checked(EngineSpec spec) {
  const auto ranks = static_cast<int>(spec.placement.devices.size());
  if (spec.max_num_seqs < 1 || spec.max_num_batched_tokens < 1 || ranks < 1) {
    throw Error("--max-num-seqs, --max-num-batched-tokens and --tensor-parallel-size must be at least 1");
  }
  if (ranks > kMaxRanks) throw Error(concat("--tensor-parallel-size must be at most ", kMaxRanks));
  check_decoder(spec.target.decoder, spec.target.checkpoint.source, ranks);
  if (std::ssize(spec.token_texts) > spec.target.vocab_size) throw Error("token_texts is longer than the vocabulary");
  return spec;
}

SchedulerLimits limits_of(const EngineSpec& spec, const DrafterLimits& drafter) {
  const int image_rows = spec.vision && spec.vision->bidirectional ? spec.vision->max_tokens : 0;
  const int max_chunk = std::max(image_rows, std::min(spec.max_num_batched_tokens, kMaxChunk));
  return {.max_running = std::min(spec.max_num_seqs, kMaxLogitRows),
          .max_chunk = max_chunk,
          .min_chunk = std::max(image_rows, std::min(kMinChunk, max_chunk)),
          .lookahead = drafter.lookahead()};
}

CacheLayout layout_of(const EngineSpec& spec, const DrafterDescription& drafter, int ranks, int max_rows) {
  std::vector<CachedLayer> layers =
      cached_layers(spec.target.decoder, ranks, spec.cache_codec, spec.unquantized_cache_layers);
  std::ranges::copy(drafter.cached_layers, std::back_inserter(layers));
  const int longest = spec.wanted_context();
  if (longest < 2 || longest > 1 << 24) {
    throw Error(concat("the context length is ", longest, " but must be from 2 to ", 1 << 24, "; set --max-model-len"));
  }
  return {layers, longest + drafter.limits.lookahead(), max_rows, drafter.limits.lookahead()};
}

}  // namespace

CheckedSpec::CheckedSpec(EngineSpec unchecked)
    : spec(checked(std::move(unchecked))),
      drafter(describe_drafter(spec.drafter, spec.target, ranks(), spec.cache_codec)),
      target_weights(open_checkpoint(spec.target.checkpoint)),
      drafter_weights(drafter.checkpoint != nullptr ? open_checkpoint(*drafter.checkpoint) : nullptr),
      vision_weights(spec.vision ? open_checkpoint(spec.vision->checkpoint) : nullptr),
      limits(limits_of(spec, drafter.limits)),
      layout(layout_of(spec, drafter, ranks(), max_rows())) {}

}  // namespace ampflash
