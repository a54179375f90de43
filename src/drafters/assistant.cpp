#include "drafters/assistant.h"

#include <algorithm>
#include <set>

#include "core/errors.h"

namespace ampflash {
namespace {

TokenTable load_head(const ModelSource& source, const AssistantSpec& spec, int vocab_size) {
  const TensorNames& names = spec.decoder.traits().names;
  const std::string module = spec.tied_head ? spec.decoder.prefix + names.embedding : names.head;
  return {source, {source.checkpoint, module, vocab_size, spec.decoder.hidden_size}, spec.head_codec};
}

std::set<int> key_owners(const AssistantSpec& spec) {
  std::set<int> owners;
  for (const AnyLayerSpec& layer : spec.decoder.layers) owners.insert(std::get<LayerSpec>(layer).keys_from);
  return owners;
}

void check_assistant(const AssistantSpec& spec, const TargetSpec& target, int ranks) {
  const std::string& source = spec.checkpoint.source;
  check_decoder(spec.decoder, source, ranks, &target.decoder);
  const bool has_keys_to_read = std::ranges::all_of(spec.decoder.layers, [](const AnyLayerSpec& any) {
    const auto* layer = std::get_if<LayerSpec>(&any);
    return layer != nullptr && layer->borrows_keys() && layer->window != 1;
  });
  if (!has_keys_to_read || key_owners(spec).size() > 2 || spec.decoder.hidden_size > target.decoder.hidden_size) {
    throw Error(concat(source, " does not fit ", target.checkpoint.source,
                       " in its layers or width; use the drafter made for this target"));
  }
  check_depth(spec.depth);
  if (spec.clusters != 0 && (target.vocab_size % spec.clusters != 0 || spec.kept_clusters < 1)) {
    throw Error(concat(source, " keeps ", spec.kept_clusters, " of ", spec.clusters, " equal clusters of ",
                       target.vocab_size, " tokens, which cannot be; check its config.json"));
  }
}

}  // namespace

DrafterDescription AssistantSpec::describe(const TargetSpec& target, int ranks, CacheCodec /*codec*/) const {
  check_assistant(*this, target, ranks);
  // The target's final hidden states are cached as an extra KV cache layer. It gets the same window as the
  // sliding-window layers, so that it shares their pages and needs no block of its own.
  int window = 0;
  for (const AnyLayerSpec& layer : decoder.layers) window = std::max(window, std::get<LayerSpec>(layer).window);
  return {DrafterLimits::of_model(drafting, depth, 0),
          &checkpoint,
          {cached_states_layer(target.decoder.hidden_size, window)}};
}

std::unique_ptr<Drafter> AssistantSpec::load(const ModelSource& source, const Target& target) const {
  return std::make_unique<Assistant>(source, *this, target);
}

Assistant::Assistant(const ModelSource& source, const AssistantSpec& spec, const Target& target)
    : spec_(spec),
      target_(target),
      limits_(DrafterLimits::of_model(spec.drafting, spec.depth, 0)),
      target_width_(target.spec.decoder.hidden_size),
      pre_projection_(
          source.replicated({source.checkpoint, "pre_projection", spec.decoder.hidden_size, 2 * target_width_})),
      post_projection_(
          source.replicated({source.checkpoint, "post_projection", target_width_, spec.decoder.hidden_size})),
      decoder_(source, spec.decoder, &target.decoder),
      head_(source, load_head(source, spec, target.spec.vocab_size), {}, {}),
      beam_(source.scratch),
      lengths_(source.scratch.take<int32_t>(kMaxLogitRows)),
      ancestors_(source.scratch.take<uint32_t>(kMaxLogitRows)),
      inputs_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * pre_projection_.inputs)),
      outputs_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * target_width_)) {
  if (spec.clusters > 0) clusters_.emplace(source, spec, head_.table());
}

void Assistant::propose(const Pass& round, const RoundStart& start) const {
  const Proposals layout = proposals(round);
  Pass step = beam_.open(round, start, layout);
  step.cached_lengths = lengths_;
  step.ancestors = layout.width > 1 ? ancestors_ : nullptr;
  RecallStates recall{.out = inputs_ + target_width_,
                      .out_stride = pre_projection_.inputs,
                      .dims = target_width_,
                      .beam_width = layout.width,
                      .nodes = beam_.nodes(),
                      .cache = states(step),
                      .start = start,
                      .lengths = lengths_,
                      .ancestors = ancestors_,
                      .planes = borrowed_planes(step.cache)};
  for (int depth = 0; depth < layout.depth; ++depth) {
    step.backend().for_cells(step.rows(), target_width_, recall);
    run_layers(step);
    float* logits = head_.project(step);
    if (clusters_) clusters_->restrict(step, logits);
    head_.find_best(step, logits, beam_.top_tokens());
    beam_.extend(step, start, layout, depth);
    if (depth + 1 == layout.depth) break;
    recall.parents = outputs_;
    bf16_matmul(step.backend(), outputs_, step.activations.normed, step.rows(), post_projection_);
  }
}

void Assistant::run_layers(const Pass& step) const {
  const Activations& act = step.activations;
  target_.embedding.embed(step, beam_.tokens());
  step.backend().for_cells(
      step.rows(), target_width_,
      ScaleRows{inputs_, pre_projection_.inputs, act.branch, target_width_, target_.spec.embedding_scale});
  bf16_matmul(step.backend(), act.branch, inputs_, step.rows(), pre_projection_);
  decoder_.forward(step, 1, {});
}

void Assistant::observe(const Pass& pass, const TokenId* /*tokens*/, const Acceptance* accepted) const {
  const Acceptance* paths = pass.ancestors != nullptr ? accepted : nullptr;
  pass.backend().for_cells(pass.sequences.count * pass.sequences.max_rows, target_width_,
                           StoreStates{states(pass), pass.activations.normed, target_width_, pass.sequences, paths});
}

size_t Assistant::round_bytes() const {
  return spec_.depth *
         (pre_projection_.bytes() + decoder_.weights_read().bytes + head_.table().bytes() + post_projection_.bytes());
}

Proposals Assistant::proposals(const Pass& round) const {
  return head_.beam_proposals(round, limits_.steps(std::max(round.sequences.count, 1), round.rows()));
}

std::array<CachePlane, RecallStates::kMaxPlanes> Assistant::borrowed_planes(const KvCache& cache) const {
  std::vector<CachePlane> planes;
  for (const int owner : key_owners(spec_)) target_.decoder.layers()[owner].mixer().list_path_commits(cache, planes);
  std::array<CachePlane, RecallStates::kMaxPlanes> padded{};
  std::ranges::copy(planes, padded.begin());
  return padded;
}

CachedStates Assistant::states(const Pass& pass) const {
  return cached_states(pass.cache.layer(target_.decoder.cached_layers_end()));
}

}  // namespace ampflash
