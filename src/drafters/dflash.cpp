#include "drafters/dflash.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr int kTracedLogits = 5;

TokenTable load_embedding(Loader& loader, const Checkpoint& checkpoint, const DFlashSpec& spec, const Target& target,
                          Shard shard) {
  if (!spec.own_embedding) return target.embedding;
  const StoredLinear stored(checkpoint, "embed_tokens", target.spec.vocab_size, spec.decoder.hidden_size);
  // It is usually a frozen copy of the target's, and the 31B's takes 2.8 GB.
  if (stored.same_floats_as(target.stored_embedding)) return target.embedding;
  return {loader, TokenTable::require_floats(stored), shard, target.spec.table_codec};
}

TokenTable load_head(Loader& loader, const Checkpoint& checkpoint, const DFlashSpec& spec, const Target& target,
                     Shard shard) {
  const StoredLinear stored = spec.own_head_size == 0
                                  ? target.stored_head
                                  : StoredLinear(checkpoint, "lm_head", spec.own_head_size, spec.decoder.hidden_size);
  // A coarser copy of the target's head costs memory, and halves what drafting reads of it.
  const bool wants_copy = spec.head_codec != Codec::kBf16 && !stored.is_int4();
  if (!wants_copy && (spec.own_head_size == 0 || stored.same_floats_as(target.stored_head))) return target.head;
  return {loader, stored, shard, spec.head_codec};
}

std::vector<TokenId> read_target_ids(const Checkpoint& checkpoint, const DFlashSpec& spec, int vocab_size) {
  std::vector<TokenId> ids(spec.own_head_size > 0 ? spec.own_head_size : vocab_size);
  std::iota(ids.begin(), ids.end(), 0);
  if (std::ssize(ids) == vocab_size) return ids;
  const TensorView offsets = checkpoint.tensor("d2t", {std::ssize(ids)}, Content::kIndices);
  for (TokenId& id : ids) {
    const int64_t offset = offsets.type == DType::kInt64 ? offsets.at<int64_t>(0, id) : offsets.at<int32_t>(0, id);
    if (offset < -id || offset >= vocab_size - id) {
      throw Error(concat(checkpoint.source(), ": d2t maps token ", id, " outside the target's ", vocab_size,
                         " tokens; use the drafter made for this target"));
    }
    id += static_cast<TokenId>(offset);
  }
  return ids;
}

int taps_width(const DFlashSpec& spec) { return static_cast<int>(spec.taps.size()) * spec.decoder.hidden_size; }

}  // namespace

void check_dflash(const DFlashSpec& spec, const TargetSpec& target, int ranks) {
  const std::string& source = spec.checkpoint.source;
  check_decoder(spec.decoder, source, ranks);
  const std::set taps(spec.taps.begin(), spec.taps.end());
  const bool taps_fit = !taps.empty() && taps.size() == spec.taps.size() && *taps.begin() >= 0 &&
                        *taps.rbegin() < std::ssize(target.decoder.layers);
  if (!taps_fit || spec.decoder.hidden_size != target.decoder.hidden_size || spec.mask_token < 0 ||
      spec.mask_token >= target.vocab_size || spec.own_head_size > target.vocab_size || spec.embedding_scales.empty()) {
    throw Error(concat(source, " does not fit ", target.checkpoint.source,
                       " in its tapped layers, width or tokens; use the drafter made for this target"));
  }
  if (spec.block_size > kMaxDepth + 1 || spec.depth < 1 ||
      spec.depth > std::min(kMaxDepth, spec.block_size - spec.first_draft_row)) {
    throw Error(concat(source, " drafts ", spec.depth, " tokens from a block of ", spec.block_size, "; blocks of 2 to ",
                       kMaxDepth + 1, " are supported"));
  }
  if (taps_width(spec) % ranks != 0) throw Error(concat(source, " cannot be shared by ", ranks, " ranks"));
}

DFlash::DFlash(Loader& loader, const Checkpoint& checkpoint, const DFlashSpec& spec, const Target& target, Shard shard,
               Arena& scratch)
    : spec_(spec),
      embedding_scale_(spec.embedding_scales.front()),
      embedding_(load_embedding(loader, checkpoint, spec, target, shard)),
      head_(load_head(loader, checkpoint, spec, target, shard)),
      target_ids_(read_target_ids(checkpoint, spec, target.spec.vocab_size)),
      device_target_ids_(loader.array(target_ids_)),
      fused_taps_(share_of(taps_width(spec), shard)),
      fuse_taps_(loader.matrix(
          {{{{checkpoint, "fc", spec.decoder.hidden_size, taps_width(spec)}, {0, spec.decoder.hidden_size}}},
           Join::kStacked,
           fused_taps_,
           spec.decoder.float_codec})),
      context_norm_(loader.gains(checkpoint, "hidden_norm.weight", spec.decoder.hidden_size)),
      decoder_(loader, checkpoint, spec.decoder, shard, static_cast<int>(target.spec.decoder.layers.size())),
      settings_(loader.array(std::vector(kMaxLogitRows, SamplingRow{.top_count = kProposedTokens}))),
      blocks_{scratch.take<TokenId>(kMaxLogitRows), scratch.take<int32_t>(kMaxLogitRows + 1),
              scratch.take<int32_t>(kMaxLogitRows)},
      proposals_(scratch.take<Sampled>(kMaxLogitRows * shard.count)) {}

// The whole block is drafted whatever the depth: in a bidirectional layer every draft depends on the block's length.
Proposals DFlash::propose(const Pass& round, const RoundStart& start) const {
  round.backend().open_blocks({blocks_, start, spec_.block_size, spec_.mask_token});
  Pass block = round;
  block.sequences = {blocks_.row_starts, blocks_.lengths, start.sequences, start.sequences * spec_.block_size,
                     spec_.block_size};
  block.ancestors = nullptr;
  embedding_.embed(block, blocks_.tokens);
  // The block's keys and values land where `observe` will write the context's.
  decoder_.forward(block, embedding_scale_, {});
  head_.sample_shards(block, {.out = proposals_,
                              .rows = block.rows(),
                              .scale = spec_.logit_scale,
                              .cap = spec_.logit_cap,
                              .settings = settings_});
  return {.best = proposals_,
          .depth = spec_.depth,
          .block_rows = spec_.block_size,
          .first_row = spec_.first_draft_row,
          .target_ids = device_target_ids_,
          .head_size = static_cast<int>(target_ids_.size()),
          .shard_size = head_.shard_size()};
}

void DFlash::observe(const Pass& pass) const {
  const Activations& act = pass.activations;
  const int hidden = spec_.decoder.hidden_size;
  pass.backend().linear({.out = act.branch,
                         .out_stride = hidden,
                         .x = act.taps + fused_taps_.first,
                         .x_stride = taps_width(spec_),
                         .rows = pass.rows(),
                         .weights = fuse_taps_,
                         .row_invariant = pass.row_invariant});
  pass.sum_branch(hidden);
  pass.backend().add_norm({.normed = act.normed,
                           .residual = act.residual,
                           .branch = act.branch,
                           .rows = pass.rows(),
                           .width = hidden,
                           .starts_stream = true,
                           .next_norm = context_norm_,
                           .epsilon = spec_.decoder.norm_epsilon});
  decoder_.cache_context(pass);
}

std::vector<Draft> DFlash::trace(Backend& backend, int sequence, int sequences) const {
  const int shard_rows = sequences * spec_.block_size;
  std::vector<Sampled> proposals(head_.filled_shards() * shard_rows);
  backend.copy(proposals.data(), proposals_, proposals.size() * sizeof(Sampled));
  backend.synchronize();
  std::vector<Draft> drafts(spec_.depth);
  int row = sequence * spec_.block_size + spec_.first_draft_row;
  for (Draft& draft : drafts) {
    for (int shard = 0; shard < head_.filled_shards(); ++shard) {
      const Sampled& best = proposals[shard * shard_rows + row];
      for (int i = 0; i < std::min(kTracedLogits, head_.tokens_in(shard)); ++i) {
        draft.top.emplace_back(target_ids_[shard * head_.shard_size() + best.top_ids[i]], best.top_logits[i]);
      }
    }
    std::ranges::stable_sort(draft.top, std::greater{}, &ScoredTokens::value_type::second);
    draft.top.resize(std::min<size_t>(kTracedLogits, draft.top.size()));
    draft.id = draft.top.front().first;
    ++row;
  }
  return drafts;
}

}  // namespace ampflash
