#include "drafters/mtp.h"

#include <array>

#include "core/errors.h"

namespace ampflash {
namespace {

class Mtp final : public Drafter {
 public:
  Mtp(const ModelSource& source, const MtpSpec& spec, const Target& target);

  void propose(const Pass& round, const RoundStart& start) const override;
  [[nodiscard]] Proposals proposals(const Pass& round) const override;
  [[nodiscard]] std::span<const TokenId> target_ids() const override { return head_.target_ids(); }
  [[nodiscard]] std::span<const int> taps() const override { return kTaps; }
  [[nodiscard]] bool reads_final_states() const override { return true; }
  void observe(const Pass& pass, const TokenId* tokens, const Acceptance* accepted) const override;
  [[nodiscard]] size_t round_bytes() const override {
    return spec_.depth * (projection_.bytes() + decoder_.weights_read().bytes + head_.common_bytes());
  }
  [[nodiscard]] size_t rare_token_bytes() const override { return head_.rare_bytes(); }
  [[nodiscard]] const Decoder* decoder() const override { return &decoder_; }

 private:
  // `observe` takes the token embeddings from the target's pass instead of looking them up, so that an image's tokens
  // get the vision tower's output.
  static constexpr std::array kTaps{kEmbeddingTap};

  void normalize(const Pass& pass, Bf16* out, const Bf16* x, const float* gains) const;
  // Concatenates each row's token embedding and hidden state, which `pairs_` points to, and multiplies them by
  // `projection_`. The result goes to Activations::branch, where `decoder_` expects its input embeddings.
  void project_pairs(Pass pass) const;
  [[nodiscard]] CachedStates target_states(const Pass& pass) const {
    return cached_states(pass.cache.layer(decoder_.cached_layers_end()));
  }

  const MtpSpec& spec_;
  const Target& target_;
  int width_;
  const float* embedding_norm_;
  const float* state_norm_;
  Matrix projection_;
  Decoder decoder_;
  DraftHead head_;
  Beam beam_;

  RoundRows rows_;
  MtpPair* pairs_;
  Bf16* joined_;
  // `propose` runs a beam search, in steps of one forward pass and one draft position each.
  Bf16* step_states_;  // a step's hidden states after `state_norm_`; the next step's input
  Bf16* beam_states_;  // a step's hidden states for only the drafts now in the beam; the LM head's input
};

const float* load_norm(const ModelSource& source, const DecoderSpec& spec, const char* module) {
  return source.loader.gains(source.checkpoint, spec.prefix + module + ".weight", spec.hidden_size, spec.norm_offset);
}

Mtp::Mtp(const ModelSource& source, const MtpSpec& spec, const Target& target)
    : spec_(spec),
      target_(target),
      width_(spec.decoder.hidden_size),
      embedding_norm_(load_norm(source, spec.decoder, "pre_fc_norm_embedding")),
      state_norm_(load_norm(source, spec.decoder, "pre_fc_norm_hidden")),
      projection_(source.replicated({source.checkpoint, spec.decoder.prefix + "fc", width_, 2 * width_},
                                    spec.decoder.float_codec)),
      decoder_(source, spec.decoder, &target.decoder),
      head_(source, head_for_drafts(source, target, target.stored_head, spec.head_codec), {},
            {.rare_tokens = spec.rare_tokens}),
      beam_(source.scratch),
      rows_(take_block_rows(source.scratch)),
      pairs_(source.scratch.take<MtpPair>(source.scratch.max_rows())),
      joined_(source.scratch.lease().take<Bf16>(source.scratch.max_rows() * projection_.inputs)),
      step_states_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * width_)),
      beam_states_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * width_)) {
  rows_.ancestors = source.scratch.take<uint32_t>(kMaxLogitRows);
}

void Mtp::propose(const Pass& round, const RoundStart& start) const {
  const Proposals layout = proposals(round);
  const Activations& act = round.activations;
  OpenMtpStep open{.pairs = pairs_,
                   .out = rows_,
                   .start = start,
                   .proposals = layout,
                   .beam = beam_.nodes(),
                   .embeddings = act.normed,
                   .states = step_states_,
                   .width = width_,
                   .target_states = target_states(round)};
  Pass beam = round;
  beam.sequences.total_rows = start.sequences * layout.width;
  if (layout.width > 1) beam.activations.normed = beam_states_;
  Pass step = round;
  step.ancestors = layout.width > 1 ? rows_.ancestors : nullptr;
  for (; open.depth < layout.depth; ++open.depth) {
    const int rows = open.rows_of_step(open.depth);
    step.sequences = {rows_.row_starts,       rows_.lengths, start.sequences,
                      start.sequences * rows, rows,          round.sequences.max_length};
    step.backend().for_cells(start.sequences, rows, open);
    target_.embedding.embed(step, rows_.tokens);
    normalize(step, act.normed, act.branch, embedding_norm_);
    project_pairs(step);
    decoder_.forward(step, 1, {});
    if (open.depth + 1 < layout.depth) normalize(step, step_states_, act.normed, state_norm_);
    if (layout.width > 1)
      step.backend().for_cells(beam.rows(), width_, TakeBeamRows{beam_states_, act.normed, width_, rows, layout.width});
    head_.find_best(beam, head_.project(beam), beam_.top_tokens());
    beam_.extend(beam, start, layout, open.depth);
  }
}

Proposals Mtp::proposals(const Pass& round) const {
  const DrafterLimits limits = spec_.limits();
  const int sequences = std::max(round.sequences.count, 1);
  const int width = round.ancestors != nullptr ? limits.step_width(sequences, round.rows()) : 1;
  return head_.beam_proposals(limits.steps(sequences, round.rows()), width);
}

// Writes the MTP layer's KV cache entries only for accepted tokens, straight to their final positions. So, unlike the
// target's, they need not be moved after a draft tree is verified (see Drafter::list_path_commits).
void Mtp::observe(const Pass& pass, const TokenId* /*tokens*/, const Acceptance* accepted) const {
  const Activations& act = pass.activations;
  Bf16* states = act.branch;
  Bf16* embeddings = act.normed;
  normalize(pass, states, act.normed, state_norm_);
  normalize(pass, embeddings, act.taps, embedding_norm_);
  pass.backend().for_cells(pass.sequences.count * pass.sequences.max_rows, width_,
                           StoreStates{target_states(pass), states, width_, pass.sequences, accepted});
  pass.backend().for_cells(1, pass.rows(),
                           PairKeptTokens{.pairs = pairs_,
                                          .out = rows_,
                                          .sequences = pass.sequences,
                                          .accepted = accepted,
                                          .embeddings = embeddings,
                                          .states = states,
                                          .width = width_,
                                          .earlier_states = target_states(pass)});
  Pass behind = pass;
  behind.sequences.row_starts = rows_.row_starts;
  behind.sequences.lengths = rows_.lengths;
  behind.ancestors = nullptr;
  project_pairs(behind);
  decoder_.fill_cache(behind, 1, {});
}

void Mtp::normalize(const Pass& pass, Bf16* out, const Bf16* x, const float* gains) const {
  pass.backend().add_norm({.normed = out,
                           .residual = pass.activations.residual,
                           .branch = x,
                           .rows = pass.rows(),
                           .width = width_,
                           .starts_stream = true,
                           .next_norm = gains,
                           .epsilon = spec_.decoder.norm_epsilon});
}

void Mtp::project_pairs(Pass pass) const {
  pass.backend().for_cells(pass.rows(), width_, JoinMtpPairs{joined_, pairs_, width_});
  // Keep this matmul's activations in bf16. The workspace for int8 activations is sized for the decoder layers'
  // matrices, and `projection_` may have more inputs than any of them.
  pass.shortcuts = {};
  MicroBatch(pass, width_).matmul(pass.activations.branch, joined_, projection_);
}

}  // namespace

DrafterLimits MtpSpec::limits() const {
  DrafterLimits limits = DrafterLimits::of_model(drafting, depth, 0, rare_tokens);
  limits.reruns_nodes = true;
  return limits;
}

DrafterDescription MtpSpec::describe(const TargetSpec& target, int ranks, CacheCodec codec) const {
  check_decoder(decoder, checkpoint.source, ranks);
  if (decoder.layers.size() != 1 || decoder.hidden_size != target.decoder.hidden_size) {
    throw Error(concat("the MTP layer of ", checkpoint.source, " does not fit ", target.checkpoint.source,
                       "; use the one made for this target"));
  }
  check_depth(depth);
  check_rare_tokens(rare_tokens, target.vocab_size);
  std::vector<CachedLayer> layers = cached_layers(decoder, ranks, codec);
  // To continue from position p, the drafter needs the target's hidden state at p - 1. So those states are cached as
  // one more layer, with a sliding window of 2 positions: p - 1 and p.
  layers.push_back(cached_states_layer(decoder.hidden_size, 2));
  return {limits(), &checkpoint, layers};
}

std::unique_ptr<Drafter> MtpSpec::load(const ModelSource& source, const Target& target) const {
  return std::make_unique<Mtp>(source, *this, target);
}

}  // namespace ampflash
