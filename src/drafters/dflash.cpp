#include "drafters/dflash.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "core/errors.h"

namespace ampflash {
namespace {

TokenTable load_embedding(const ModelSource& source, const DFlashSpec& spec, const Target& target) {
  if (!spec.own_embedding) return target.embedding;
  const StoredLinear stored(source.checkpoint, spec.decoder.traits().names.embedding, target.spec.vocab_size,
                            spec.decoder.hidden_size);
  // A drafter's embedding is usually a copy of the target's. Sharing it saves 2.8 GB with Gemma-4-31B.
  if (stored.same_floats_as(target.stored_embedding)) return target.embedding;
  return {source, TokenTable::require_floats(stored), target.spec.table_codec};
}

TokenTable load_head(const ModelSource& source, const DFlashSpec& spec, const Target& target) {
  if (spec.own_head_size == 0) return head_for_drafts(source, target, target.stored_head, spec.head_codec);
  const StoredLinear stored(source.checkpoint, spec.decoder.traits().names.head, spec.own_head_size,
                            spec.decoder.hidden_size);
  return head_for_drafts(source, target, stored, spec.head_codec);
}

std::vector<TokenId> read_target_ids(const Checkpoint& checkpoint, const DFlashSpec& spec, int vocab_size) {
  if (spec.own_head_size == 0 || spec.own_head_size == vocab_size) return {};
  std::vector<TokenId> ids(spec.own_head_size);
  std::iota(ids.begin(), ids.end(), 0);
  const TensorView offsets = checkpoint.tensor("d2t", {std::ssize(ids)}, Content::kIndices);
  for (TokenId& id : ids) {
    const int64_t offset = offsets.index(id);
    if (offset < -id || offset >= vocab_size - id) {
      throw Error(concat(checkpoint.source(), ": d2t maps token ", id, " outside the target's ", vocab_size,
                         " tokens; use the drafter made for this target"));
    }
    id += static_cast<TokenId>(offset);
  }
  return ids;
}

int taps_width(const DFlashSpec& spec) { return static_cast<int>(spec.taps.size()) * spec.decoder.hidden_size; }

void check_variant(const DFlashSpec& spec, const TargetSpec& target) {
  const std::string& source = spec.checkpoint.source;
  if (spec.markov_rank > spec.decoder.hidden_size) {
    throw Error(concat(source, " has a markov_rank of ", spec.markov_rank, "; at most its hidden size is supported"));
  }
  if (spec.selector_rank == 0 && spec.code_size == 0) return;
  if (spec.selector_top_k < kProposedTokens || spec.selector_top_k > std::min(kMaxTopLogits, target.vocab_size)) {
    throw Error(concat(source, " keeps ", spec.selector_top_k,
                       " candidates for each draft (selector_top_k or head_topk); only ", kProposedTokens, " to ",
                       kMaxTopLogits, " are supported"));
  }
  if (spec.markov_rank > 0 || (spec.own_head_size != 0 && spec.own_head_size != target.vocab_size)) {
    throw Error(concat(source,
                       " has a candidate selector with a Markov head or a reduced vocabulary, which is not "
                       "supported; use another drafter"));
  }
}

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
  check_variant(spec, target);
  check_rare_tokens(spec.rare_tokens, spec.own_head_size > 0 ? spec.own_head_size : target.vocab_size);
  if (taps_width(spec) % ranks != 0) throw Error(concat(source, " cannot be shared by ", ranks, " ranks"));
}

}  // namespace

DrafterDescription DFlashSpec::describe(const TargetSpec& target, int ranks, CacheCodec codec) const {
  check_dflash(*this, target, ranks);
  std::vector<CachedLayer> layers = cached_layers(decoder, ranks, codec);
  // A drafter with int4 weights also quantizes the KV cache of its global layers: to int8 if the target's cache has 16
  // bits, and otherwise to int4. That lowers acceptance less than the int4 weights do, and cannot change the target's
  // output.
  for (CachedLayer& layer : layers) {
    if (decoder.float_codec == Codec::kInt4 && cache_kind_of(layer.window) == CacheKind::kFull)
      layer.codec = is_scaled(codec) ? CacheCodec::kInt4 : CacheCodec::kInt8;
  }
  return {DrafterLimits::of_model(drafting, depth, block_size, rare_tokens), &checkpoint, layers};
}

std::unique_ptr<Drafter> DFlashSpec::load(const ModelSource& source, const Target& target) const {
  return std::make_unique<DFlash>(source, *this, target);
}

DFlash::DFlash(const ModelSource& source, const DFlashSpec& spec, const Target& target)
    : spec_(spec),
      embedding_scale_(spec.embedding_scales.front()),
      embedding_(load_embedding(source, spec, target)),
      head_(source, load_head(source, spec, target), read_target_ids(source.checkpoint, spec, target.spec.vocab_size),
            {std::max(kProposedTokens, spec.selector_top_k), spec.logit_scale, spec.logit_cap, spec.rare_tokens}),
      fused_taps_(share_of(taps_width(spec), source.shard)),
      fuse_taps_(source.row_parallel({source.checkpoint, "fc", spec.decoder.hidden_size, taps_width(spec)},
                                     spec.decoder.float_codec)),
      context_norm_(source.loader.gains(source.checkpoint, "hidden_norm.weight", spec.decoder.hidden_size)),
      decoder_(source, spec.decoder, &target.decoder),
      blocks_(take_block_rows(source.scratch)) {
  if (spec.markov_rank > 0) markov_.emplace(source, spec, target.spec.vocab_size, head_.table().size());
  if (spec.selector_rank > 0) selector_.emplace(source, spec, target.spec.vocab_size);
  if (spec.code_size == 0) return;
  if (target.stored_head.quantized() != nullptr) {
    throw Error(concat(spec.checkpoint.source, " is a DSpine drafter, which looks up rows of the LM head, and that of ",
                       target.spec.checkpoint.source, " is quantized; use another drafter"));
  }
  bridge_.emplace(source, spec, target.spec.vocab_size);
}

// The drafter's input is a block: the sequence's last token followed by mask tokens.
void DFlash::propose(const Pass& round, const RoundStart& start) const {
  const Proposals layout = of_blocks(round);
  const Pass block = open_blocks(round, {blocks_, start, layout.block_rows, spec_.mask_token});
  embedding_.embed(block, blocks_.tokens);
  // This pass writes the block's keys and values past the sequence's end in the drafter's KV cache. They are temporary:
  // `observe` later overwrites them with ones made from the target's hidden states.
  bridge_ ? bridge_->run_layers(block, start, layout, decoder_, embedding_scale_)
          : decoder_.forward(block, embedding_scale_, {});
  float* logits = head_.project(block);
  markov_ ? markov_->propose(block, start, head_, logits, layout, proposals(round))
          : head_.propose_blocks(block, logits);
  if (selector_) selector_->rescore(block, start, layout, proposals(round));
  if (bridge_) bridge_->rescore(block, start, head_.table(), layout, proposals(round));
}

Proposals DFlash::proposals(const Pass& round) const {
  const Proposals layout = of_blocks(round);
  if (!markov_ && !selector_ && !bridge_) return layout;
  // Do not search deeper than the number of draft tokens that the target will verify for one sequence.
  const Proposals beam = head_.beam_proposals(round, std::min(layout.depth, round.sequences.max_rows - 1));
  return markov_ ? beam : CandidateSearch::merged(beam);
}

Proposals DFlash::of_blocks(const Pass& round) const {
  const int rows = drafted_block_rows(spec_.block_size, std::max(round.sequences.count, 1), round.rows());
  return head_.proposals(std::min(spec_.depth, rows - spec_.first_draft_row), rows, spec_.first_draft_row);
}

// Updates the drafter's KV cache. All of the drafter's layers compute their keys and values from one input: the
// target's hidden states, after the projection `fuse_taps_` and a norm.
void DFlash::observe(const Pass& pass, const TokenId* /*tokens*/, const Acceptance* /*accepted*/) const {
  Pass in_bf16 = pass;
  // Always use bf16 here. Autotuning checks lower precision only on normalized inputs, and the target's hidden states
  // are not normalized.
  in_bf16.shortcuts = {};
  MicroBatch batch(in_bf16, spec_.decoder.hidden_size);
  batch.write_branch(pass.activations.taps + fused_taps_.first, fuse_taps_, taps_width(spec_));
  pass.backend().add_norm({.normed = batch.normed(),
                           .residual = pass.activations.residual,
                           .branch = batch.branch(),
                           .rows = pass.rows(),
                           .width = spec_.decoder.hidden_size,
                           .starts_stream = true,
                           .next_norm = context_norm_,
                           .epsilon = spec_.decoder.norm_epsilon,
                           .partial_sums = batch.finish_branch()});
  for (const Layer& layer : decoder_.layers()) layer.attention().cache_context(pass);
}

void DFlash::list_path_commits(const KvCache& cache, std::vector<CachePlane>& planes) const {
  for (const Layer& layer : decoder_.layers()) layer.mixer().list_path_commits(cache, planes);
}

size_t DFlash::round_bytes() const {
  const size_t extra = markov_ ? spec_.depth * markov_->step_bytes() : bridge_ ? bridge_->round_bytes() : 0;
  return decoder_.weights_read().bytes + head_.common_bytes() + fuse_taps_.bytes() + extra;
}

}  // namespace ampflash
