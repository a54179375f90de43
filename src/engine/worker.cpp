// A worker's steps. worker_setup.cpp builds it.
#include "engine/worker.h"

#include <algorithm>

namespace ampflash {
namespace {

// Past this many rows a round costs a 3090 more time than its drafts can win.
constexpr int kMaxVerifiedRows = 64;

// Each count has graphs of its own, which take memory. Larger rounds are long enough to hide their launches.
constexpr int kMaxGraphedSequences = 16;

enum GraphKind : uint8_t { kVerifyGraph, kObserveGraph };

}  // namespace

std::vector<Outcome> Worker::run(const Step& step) {
  staged_masks_.clear();
  memory_.cache.apply(step.moves);
  if (step.is_round()) return round(step.sequences);
  return {prefill(*step.sequences[0], step.prefill_rows)};
}

void Worker::set_draft_embedding_scale(float scale) {
  rank_.backend->synchronize();
  rank_.backend->forget_graphs();
  drafter_->set_embedding_scale(scale);
}

Outcome Worker::prefill(const Sequence& sequence, int rows) {
  const bool ends_prompt = sequence.computed + rows == sequence.length();
  std::copy_n(sequence.tokens().begin() + sequence.computed, rows, tokens_.host);
  stage_sequence(0, sequence, rows);
  if (ends_prompt) stage_choice(0, sequence, sequence.length());
  upload_inputs(1);

  const Pass pass = pass_of(1, rows, false);
  target_->forward(pass, tokens_.device, drafter_->taps());
  if (ends_prompt) {
    sample(pass, rows - 1, 1);
    download_choices(1);
  }
  rank_.backend->mark();
  drafter_->observe(pass);
  rank_.backend->wait();
  return {.choices = {choices_.host, ends_prompt ? 1U : 0U}};
}

std::vector<Outcome> Worker::round(std::span<Sequence* const> sequences) {
  const auto count = static_cast<int>(sequences.size());
  const int most_drafts = std::max(0, std::min(drafter_->depth(count), kMaxVerifiedRows / count - 1));
  std::vector<TokenId> known_drafts(sequences.size() * most_drafts);
  const auto offer_of = [&](int index) {
    return Offer{index, sequences[index]->tokens(),
                 std::span(known_drafts).subspan(size_t{1} * index * most_drafts, most_drafts),
                 sequences[index]->request().trace_drafts};
  };
  std::vector<Outcome> outcomes(count);
  for (int index = 0; index < count && most_drafts > 0; ++index)
    outcomes[index].drafted = drafter_->offer(offer_of(index));

  // All sequences get the same rows, so that few graphs cover every round. Rows without a draft verify token 0.
  const int depth = std::ranges::max(outcomes, {}, &Outcome::drafted).drafted > 0 ? most_drafts : 0;
  const int rows_each = 1 + depth;
  for (int index = 0; index < count; ++index) {
    const Sequence& sequence = *sequences[index];
    const int first = index * rows_each;
    tokens_.host[first] = sequence.tokens().back();
    std::copy_n(offer_of(index).drafts.begin(), depth, tokens_.host + first + 1);
    stage_sequence(index, sequence, rows_each);
    for (int row = 0; row < rows_each; ++row) stage_choice(first + row, sequence, sequence.length() + row);
  }
  upload_inputs(count);

  Backend& backend = *rank_.backend;
  const Pass pass = pass_of(count, rows_each, true);
  const auto queue = [&](GraphKind kind, const std::function<void()>& work) {
    count <= kMaxGraphedSequences ? backend.replay({kind, count, rows_each}, work) : work();
  };
  queue(kVerifyGraph, [&] { draft_and_verify(pass); });
  download_choices(pass.rows());
  // The drafter catches up while the host reads the tokens and prepares the next round.
  backend.mark();
  if (!drafter_->taps().empty()) queue(kObserveGraph, [&] { drafter_->observe(pass); });
  backend.wait();

  for (int index = 0; index < count; ++index) {
    Outcome& outcome = outcomes[index];
    const size_t accepted = std::min(accepted_.host[index], outcome.drafted);
    outcome.choices = {choices_.host + int64_t{index} * rows_each, accepted + 1};
    if (outcome.drafted > 0 && offer_of(index).traced) outcome.drafts = drafter_->trace(pass, offer_of(index));
  }
  return outcomes;
}

void Worker::draft_and_verify(const Pass& pass) const {
  const int depth = pass.sequences.max_rows - 1;
  if (depth > 0) drafter_->propose(pass, tokens_.device);
  target_->forward(pass, tokens_.device, drafter_->taps());
  sample(pass, 0, pass.rows());
  pass.backend().accept({accepted_.device, tokens_.device, choices_.device, pass.sequences.count, depth});
}

Pass Worker::pass_of(int sequences, int rows_each, bool is_round) const {
  return {.rank = rank_,
          .activations = activations_,
          .cache = {&blueprint_.layout, memory_.cache.blocks(), tables_.device},
          .sequences = {row_starts_.device, lengths_.device, sequences, sequences * rows_each, rows_each},
          .row_invariant = is_round};
}

void Worker::stage_sequence(int index, const Sequence& sequence, int rows_each) {
  row_starts_.host[index] = index * rows_each;
  row_starts_.host[index + 1] = (index + 1) * rows_each;
  lengths_.host[index] = sequence.computed + rows_each;
  sequence.pages.write_table(blueprint_.layout, tables_.host + int64_t{index} * blueprint_.layout.table_size());
}

void Worker::stage_choice(int row, const Sequence& sequence, int position) {
  settings_.host[row] = sequence.rules.settings_at(position);
  const TokenMask* mask = sequence.rules.mask_at(position);
  if (mask == nullptr) return;
  if (staged_masks_.empty() || staged_masks_.back() != mask) {
    rank_.backend->copy(masks_ + staged_masks_.size() * mask->size(), mask->data(), mask->size() * sizeof(uint32_t));
    staged_masks_.push_back(mask);
  }
  settings_.host[row].mask = static_cast<int>(staged_masks_.size()) - 1;
}

void Worker::upload_inputs(int sequences) {
  memory_.inputs.upload(*rank_.backend, tables_.host + int64_t{sequences} * blueprint_.layout.table_size());
}

void Worker::sample(const Pass& pass, int first_row, int rows) const {
  target_->head.sample(pass, first_row,
                       {.out = choices_.device,
                        .rows = rows,
                        .cap = blueprint_.spec.target.logit_cap,
                        .settings = settings_.device,
                        .masks = masks_});
}

void Worker::download_choices(int rows) const { memory_.outputs.download(*rank_.backend, choices_.host + rows); }

}  // namespace ampflash
