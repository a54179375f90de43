#include "engine/blueprint.h"

#include <algorithm>

#include "core/errors.h"

namespace ampflash {
namespace {

// A 3090 is bound by its tensor cores from about 20 rows on.
constexpr int kMinChunk = 128;
// Longer chunks are no faster, and their activations would take the place of context.
constexpr int kMaxChunk = 2048;
constexpr int kThriftyChunk = 1024;

int rank_count(const EngineSpec& spec) { return static_cast<int>(spec.placement.devices.size()); }

EngineSpec checked(EngineSpec spec) {
  if (spec.max_num_seqs < 1 || spec.max_num_batched_tokens < 1 || spec.placement.devices.empty()) {
    throw Error("--max-num-seqs, --max-num-batched-tokens and --tensor-parallel-size must be at least 1");
  }
  if (rank_count(spec) > kMaxRanks) throw Error(concat("--tensor-parallel-size must be at most ", kMaxRanks));
  check_decoder(spec.target.decoder, spec.target.checkpoint.source, rank_count(spec));
  check_drafter(spec.drafter, spec.target, rank_count(spec));
  if (spec.vision) check_vision(*spec.vision);
  return spec;
}

SchedulerLimits limits_of(const EngineSpec& spec) {
  const int image_rows = spec.vision ? spec.vision->max_tokens : 0;
  const int max_chunk = std::max(image_rows, std::min(spec.max_num_batched_tokens, kMaxChunk));
  return {.max_running = std::min(spec.max_num_seqs, kMaxLogitRows),
          .max_chunk = max_chunk,
          .min_chunk = std::max(image_rows, std::min(kMinChunk, max_chunk)),
          .lookahead = lookahead_of(spec.drafter)};
}

CacheLayout layout_of(const EngineSpec& spec, int lookahead, int max_rows) {
  std::vector<CachedLayer> layers = cached_layers(spec.target.decoder, rank_count(spec), spec.cache_codec);
  std::ranges::copy(cached_layers(spec.drafter, spec.target, rank_count(spec), spec.cache_codec),
                    std::back_inserter(layers));
  const int longest = spec.wanted_context();
  if (longest < 2 || longest > 1 << 24) {
    throw Error(concat("the context length is ", longest, " but must be from 2 to ", 1 << 24, "; set --max-model-len"));
  }
  return {layers, longest + lookahead, max_rows};
}

}  // namespace

Blueprint::Blueprint(EngineSpec unchecked)
    : spec(checked(std::move(unchecked))),
      target_weights(open_checkpoint(spec.target.checkpoint)),
      drafter_weights(open_weights(spec.drafter)),
      vision_weights(spec.vision ? open_checkpoint(spec.vision->checkpoint) : nullptr),
      limits(limits_of(spec)),
      max_rows(std::max(limits.max_chunk, kMaxLogitRows)),
      layout(layout_of(spec, limits.lookahead, max_rows)) {}

void Blueprint::shorten_chunks() {
  limits.max_chunk = std::clamp(kThriftyChunk, limits.min_chunk, limits.max_chunk);
  max_rows = std::max(limits.max_chunk, kMaxLogitRows);
}

}  // namespace ampflash
