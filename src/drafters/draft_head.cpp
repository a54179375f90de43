#include "drafters/draft_head.h"

#include <numeric>

namespace ampflash {
namespace {

std::vector<TokenId> or_same_ids(std::vector<TokenId> ids, int size) {
  if (!ids.empty()) return ids;
  ids.resize(size);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

}  // namespace

DraftHead::DraftHead(const ModelSource& source, const TokenTable& table, std::vector<TokenId> target_ids,
                     const Settings& settings)
    : table_(table),
      settings_(settings),
      target_ids_(or_same_ids(std::move(target_ids), table.size())),
      device_target_ids_(source.loader.array(target_ids_)),
      sampling_(source.loader.array(std::vector(kMaxLogitRows, SamplingRow{.top_count = settings.top_count}))),
      logits_(source.scratch.lease().take<float>(size_t{kMaxLogitRows} * table.shard_size())),
      best_(source.scratch.take<Sampled>(size_t{kMaxLogitRows} * kMaxRanks)) {}

Proposals DraftHead::proposals(int depth, int block_rows, int first_row) const {
  return {.best = best_,
          .depth = depth,
          .block_rows = block_rows,
          .first_row = first_row,
          .target_ids = device_target_ids_,
          .head_size = table_.size(),
          .shard_size = table_.shard_size()};
}

Proposals DraftHead::beam_proposals(int depth, int width) const {
  Proposals beam = proposals(depth, depth * width, 0);
  beam.width = width;
  return beam;
}

Proposals DraftHead::beam_proposals(const Pass& round, int depth) const {
  return beam_proposals(depth, round.ancestors != nullptr ? beam_width(round.sequences.count, round.rows(), depth) : 1);
}

float* DraftHead::project(const Pass& pass) const {
  if (pass.drafts_rare_tokens || settings_.rare_tokens.count == 0) {
    table_.project(pass, pass.activations.normed, pass.rows(), logits_);
  } else {
    table_.project_except(pass, settings_.rare_tokens, logits_);
  }
  return logits_;
}

void DraftHead::find_best(const Pass& pass, float* logits, Sampled* out) const {
  table_.sample_shards(pass, {.out = out,
                              .logits = logits,
                              .rows = pass.rows(),
                              .scale = settings_.logit_scale,
                              .cap = settings_.logit_cap,
                              .settings = sampling_});
}

TokenTable head_for_drafts(const ModelSource& source, const Target& target, const StoredLinear& stored, Codec codec) {
  // A quantized copy of the LM head costs memory, but makes drafting read fewer bytes. It saves nothing if `stored` is
  // already int4, or if the target's head is in halves: an int4 matrix, which is all that drafting reads, and a second
  // one that holds its quantization error.
  const bool wants_copy = codec != Codec::kBf16 && !stored.is_int4() && !target.head.is_in_halves();
  if (!wants_copy && (&stored == &target.stored_head || stored.same_floats_as(target.stored_head))) return target.head;
  return {source, stored, codec};
}

}  // namespace ampflash
