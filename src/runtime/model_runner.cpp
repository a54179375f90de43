#include "runtime/model_runner.h"

#include <algorithm>

#include "backend/cpu_backend.h"

namespace ampflash {
namespace {

enum RoundPart : uint8_t { kDraft, kDraftRareTokens, kVerify, kAccept };

Mark acceptance_mark(const Round& round) { return round.slot == 0 ? Mark::kEvenRound : Mark::kOddRound; }

bool needs_all_logits(std::span<const RoundInput> inputs) {
  return std::ranges::any_of(inputs, [](const RoundInput& input) { return input.settings.needs_all_logits(); });
}

}  // namespace

Footprint ModelRunner::measure(const CheckedSpec& checked, Shard shard) {
  Rank rank{shard, make_cpu_backend(1)};  // a placeholder: nothing is queued on it
  ModelRunner counted(checked, rank, Memory{}, {}, 1);
  const LoadedModels& models = counted.models_;
  Memory& memory = counted.memory_;
  for (const size_t bytes : counted.scratch_.region_bytes()) memory.activations.take<std::byte>(bytes);
  WeightsRead layers;
  for (const Decoder* decoder : models.decoders()) layers += decoder->weights_read();
  return {.weights = memory.weights.used(),
          .tower = memory.tower.used(),
          .activations = memory.activations.used(),
          .scratch_regions = counted.scratch_.region_bytes(),
          .workload = {kMaxLogitRows, checked.spec.target.vocab_size, checked.max_rows(), layers.max_inputs},
          .target_round_bytes = models.target->decoder.weights_read().bytes + models.target->head.bytes(),
          .drafter_round_bytes = models.drafter->round_bytes()};
}

ModelRunner::ModelRunner(const CheckedSpec& checked, Rank& rank, const Footprint& footprint, const MemoryPlan& plan,
                         int threads)
    : ModelRunner(checked, rank,
                  Memory{.weights = Arena(rank.backend->allocate(footprint.weights), footprint.weights),
                         .tower = Arena(plan.host_weight_bytes > 0 ? rank.backend->allocate_host(footprint.tower)
                                                                   : rank.backend->allocate(footprint.tower),
                                        footprint.tower),
                         .tower_on_host = plan.host_weight_bytes > 0,
                         .activations = Arena(rank.backend->allocate(footprint.activations), footprint.activations),
                         .cache = RankCache(*rank.backend, plan)},
                  footprint.scratch_regions, threads) {
  rank.backend->allocate_workspace(footprint.workload);
  rank.backend->synchronize();
}

ModelRunner::ModelRunner(const CheckedSpec& checked, Rank& rank, Memory memory, const std::vector<size_t>& regions,
                         int threads)
    : checked_(checked),
      rank_(rank),
      memory_(std::move(memory)),
      scratch_(memory_.activations, checked.max_rows(), regions),
      models_(checked, rank, memory_.weights, memory_.tower, memory_.tower_on_host, scratch_, threads),
      activations_(take_activations()),
      logit_activations_(take_logit_activations()),
      buffers_(*rank.backend, memory_.activations, scratch_, checked, target().head),
      scorer_(scratch_, target().head, buffers_, checked.ranks()),
      path_commits_(upload_path_commits()),
      traced_proposals_(*rank.backend, models_.drafter->proposals({.rank = rank}).best,
                        size_t{kMaxLogitRows} * checked.ranks()) {
  if (const std::optional<VisionSpec>& vision = checked.spec.vision)
    images_.emplace(*rank.backend, memory_.activations, scratch_, checked, *vision, *models_.tower);
}

// Building the models a second time over the same buffers repeats every upload. The new models are then discarded.
void ModelRunner::reload_weights(const Footprint& footprint, int threads) {
  const auto from_start = [](const Arena& arena, size_t bytes) {
    return Arena(Buffer(arena.base(), [](std::byte*) {}), bytes);
  };
  Arena weights = from_start(memory_.weights, footprint.weights);
  Arena tower = from_start(memory_.tower, footprint.tower);
  Arena activations = from_start(memory_.activations, footprint.activations);
  Scratch scratch(activations, checked_.max_rows(), footprint.scratch_regions);
  const LoadedModels models(checked_, rank_, weights, tower, memory_.tower_on_host, scratch, threads);
}

Activations ModelRunner::take_activations() {
  const size_t hidden = checked_.spec.target.decoder.hidden_size;
  const size_t size = scratch_.max_rows() * hidden;
  return {.residual = scratch_.take<float>(size),
          .normed = scratch_.take<Bf16>(size),
          .branch = scratch_.take<Bf16>(scratch_.split_k_rows() * hidden),
          .taps = scratch_.take<Bf16>(size * models_.drafter->taps().size())};
}

Activations ModelRunner::take_logit_activations() {
  const size_t size = size_t{kMaxPackedPrompts} * checked_.spec.target.decoder.hidden_size;
  return {.residual = scratch_.take<float>(size), .normed = scratch_.take<Bf16>(size), .branch = activations_.branch};
}

// Uploads a list of the KV cache buffers of all target and drafter layers. Verifying a draft tree leaves the accepted
// tokens' keys and values scattered among the rejected ones. With this list, one kernel launch moves them to
// consecutive positions in every layer.
std::span<CachePlane> ModelRunner::upload_path_commits() {
  std::vector<CachePlane> planes;
  for (const Layer& layer : target().decoder.layers()) layer.mixer().list_path_commits(cache(), planes);
  drafter().list_path_commits(cache(), planes);
  const std::span on_device(scratch_.take<CachePlane>(planes.size()), planes.size());
  if (on_device.data() != nullptr) rank_.backend->copy(on_device.data(), planes.data(), on_device.size_bytes());
  return on_device;
}

Prefilled ModelRunner::prefill(const Step& step, std::span<const RoundInput> inputs, const RuleLists& lists) {
  const auto count = static_cast<int>(inputs.size());
  RowSettings& settings = *buffers_.rows.host(0);
  for (int index = 0; index < count; ++index) {
    settings.sampling[index] = inputs[index].settings;
    settings.sampling[index].mask = inputs[index].mask_at(inputs[index].settings.position);
    settings.recent[index] = {};
  }
  Pass pass = start_prefill(step);
  if (images_) images_->add_to_prefill(step, pass);

  // Only a chunk that ends its prompt needs logits, for its last row. If there is such a chunk, the last rows of all
  // chunks get logits, since the extra rows cost next to nothing.
  std::vector<int> last_rows(std::ranges::any_of(step.entries, &Step::Entry::ends_prompt) ? count : 0);
  for (size_t index = 0; index < last_rows.size(); ++index) last_rows[index] = settings.prompt_starts[index + 1] - 1;
  Pass last = logit_pass(count);
  last.rope_positions = pass.rope_positions;
  const bool scores_prompts = std::ranges::any_of(
      step.entries, [](const Step::Entry& entry) { return !entry.sequence->tokens_to_score(entry.rows).empty(); });
  target().prefill(pass, buffers_.prompt_tokens.device(),
                   {drafter().taps(), scores_prompts || drafter().reads_final_states(), last_rows, last});
  std::vector<std::vector<PromptScore>> scores = scorer_.score(pass, step);
  if (!last_rows.empty()) {
    if (scores_prompts) buffers_.rows.upload(0, 0, 1);  // the prompt scorer overwrote the sampling settings
    buffers_.upload_lists(0, lists);
    target().head.sample(last, 0, buffers_.sample_args(count), needs_all_logits(inputs));
    buffers_.download_choices(0, count);
  }
  // The host waits below for the work queued up to this mark. The drafter's work comes after it, and is not waited for.
  rank_.backend->mark(Mark::kNow);
  drafter().observe(pass, buffers_.prompt_tokens.device(), nullptr);
  wait(Mark::kNow);
  return {std::span(buffers_.outputs.host(0)->choices).first(count), std::move(scores)};
}

void ModelRunner::queue_verification(const Round& round) {
  memory_.cache.apply(round.step.moves);
  buffers_.upload_round(round);
  if (images_) images_->upload_round(round.step, round.slot);

  Pass pass = round_pass(round);
  const Proposals proposals = round.drafts() ? drafter().proposals(pass) : Proposals{};
  queue(round, round.drafts_rare_tokens ? kDraftRareTokens : kDraft, [&] {
    const RoundStart start = buffers_.round_start(round);
    if (round.drafts()) drafter().propose(pass, start);
    RowSettings& rows = *buffers_.rows.device();
    pass.backend().grow_trees(
        {buffers_.tree_rows(), rows.sampling.data(), rows.recent.data(), start, round.shape, proposals});
  });
  if (round.is_traced && proposals.depth > 0) {
    const size_t count = size_t{1} * proposals.shards() * round.sequences() * proposals.block_rows;
    traced_proposals_.download(round.slot, count * sizeof(Sampled));
  }
  if (round.has_grammar) {
    buffers_.download_trees(round.slot);
    pass.backend().mark(Mark::kDrafts);
  }
  pass.distinct_experts = buffers_.outputs.device()->distinct_experts.data();
  queue(round, kVerify, [&] { target().forward(pass, buffers_.tree_rows().tokens, drafter().taps()); });
}

void ModelRunner::queue_acceptance(const Round& round) const {
  const Pass pass = round_pass(round);
  buffers_.upload_lists(round.slot, round.lists);
  queue(round, kAccept, [&] {
    const SampleArgs sampling = buffers_.sample_args(pass.rows());
    const RoundStart start = buffers_.round_start(round);
    target().head.sample(pass, 0, sampling, needs_all_logits(round.inputs));
    pass.backend().accept({start, buffers_.tree_rows(), sampling.out});
    drafter().observe(pass, buffers_.tree_rows().tokens, start.acceptances);
    // After a branching draft tree, move the accepted tokens' keys and values to consecutive KV cache positions. After
    // a chain of drafts, they are consecutive already.
    if (!round.shape.branches) return;
    pass.backend().keep_paths(
        {path_commits_.data(), static_cast<int>(path_commits_.size()), start.acceptances, pass.sequences});
  });
  buffers_.download_choices(round.slot, pass.rows());
  pass.backend().mark(acceptance_mark(round));
}

void ModelRunner::wait_for_acceptance(const Round& round) const { wait(acceptance_mark(round)); }

Outcome ModelRunner::outcome(const Round& round, int sequence) const {
  const StepOutputs& outputs = *buffers_.outputs.host(round.slot);
  const DraftTree tree = buffers_.tree(round, sequence);
  return {outputs.acceptances[sequence], std::span(outputs.choices).subspan(tree.first_row, tree.tokens.size())};
}

std::vector<Draft> ModelRunner::traced_drafts(const Round& round, int sequence) const {
  Proposals on_host = drafter().proposals(round_pass(round));
  on_host.best = traced_proposals_.host(round.slot);
  on_host.target_ids = drafter().target_ids().data();
  return read_drafts(on_host, sequence, round.sequences());
}

// Drops the captured CUDA graphs, because they have recorded the old scale as a kernel argument.
void ModelRunner::set_draft_embedding_scale(float scale) const {
  rank_.backend->synchronize();
  rank_.backend->forget_graphs();
  models_.drafter->set_embedding_scale(scale);
}

Pass ModelRunner::prefill_pass(int sequences, int rows, int max_rows) const {
  const RowSettings& settings = *buffers_.rows.device();
  return {.rank = rank_,
          .activations = activations_,
          .cache = cache(),
          .sequences = {settings.prompt_starts.data(), settings.lengths.data(), sequences, rows, max_rows},
          .row_invariant = false,
          .shortcuts = tuning_.prefill,
          .advances = buffers_.advances.device()};
}

Pass ModelRunner::start_prefill(const Step& step) {
  memory_.cache.apply(step.moves);
  buffers_.upload_prompts(step);
  return prefill_pass(static_cast<int>(step.entries.size()), step.rows(),
                      std::ranges::max(step.entries, {}, &Step::Entry::rows).rows);
}

Pass ModelRunner::logit_pass(int sequences) const {
  Pass pass = prefill_pass(sequences, sequences, 1);
  pass.activations = logit_activations_;
  pass.sequences.row_starts = buffers_.rows.device()->single_starts.data();
  return pass;
}

Pass ModelRunner::round_pass(const Round& round) const {
  const RoundRows rows = buffers_.tree_rows();
  return {.rank = rank_,
          .activations = activations_,
          .cache = cache(),
          .sequences = {rows.row_starts, rows.lengths, round.sequences(), round.shape.rows, round.shape.max_rows,
                        round.max_length},
          .row_invariant = true,
          .shortcuts = tuning_.rounds,
          .advances = buffers_.advances.device(),
          .ancestors = round.shape.branches ? rows.ancestors : nullptr,
          .rope_positions = images_ ? images_->round_positions() : RopePositions{},
          .drafts_rare_tokens = round.drafts_rare_tokens,
          .fuses_matmuls = tuning_.fuses_matmuls};
}

void ModelRunner::queue(const Round& round, int part, const std::function<void()>& work) const {
  const bool gathers_logits = part == kAccept && checked_.ranks() > 1 && needs_all_logits(round.inputs);
  rank_.backend->replay({part, round.sequences(), round.shape.rows, round.shape.max_rows, round.shape.branches,
                         gathers_logits, round.max_length},
                        work);
}

void ModelRunner::wait(Mark mark) const {
  rank_.backend->wait(mark);
  rank_.collective->check();
}

}  // namespace ampflash
