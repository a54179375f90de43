#include "runtime/step_buffers.h"

#include <algorithm>
#include <numeric>

namespace ampflash {
namespace {

// The most bytes of token masks in one step. A grammar needs a mask for each verified token. Other constraints
// (allowed_token_ids, min_tokens) need up to two masks for each sequence.
size_t mask_bytes(const CheckedSpec& checked) {
  const size_t masks = kMaxLogitRows + 2 * checked.limits.max_running;
  return masks * mask_words(checked.spec.target.vocab_size) * sizeof(uint32_t);
}

}  // namespace

StepBuffers::StepBuffers(Backend& backend, Arena& arena, Scratch& scratch, const CheckedSpec& checked,
                         const TokenTable& head)
    : rows(backend, arena),
      prompt_tokens(backend, arena, checked.max_rows()),
      tables(backend, arena, checked.layout, checked.limits.max_running),
      advances(backend, arena, checked.limits.max_running),
      outputs(backend, arena),
      spec_(checked.spec),
      round_inputs_(backend, arena, checked.limits.max_running),
      sampling_(scratch.lease()),
      logits_(sampling_.take<float>(size_t{kMaxLogitRows} * head.padded_size())),
      seen_bytes_(max_seen_tokens(head.size()) * sizeof(SeenToken)),
      list_bytes_(seen_bytes_ + mask_bytes(checked)),
      lists_(backend, sampling_.take<std::byte>(list_bytes_), list_bytes_),
      shortlists_(checked.ranks() > 1 ? sampling_.take<Shortlist>(size_t{kMaxLogitRows} * checked.ranks()) : nullptr) {}

void StepBuffers::upload_prompts(const Step& step) {
  RowSettings& settings = *rows.host(0);
  int row = settings.prompt_starts[0] = 0;
  for (size_t index = 0; index < step.entries.size(); ++index) {
    const auto [sequence, count] = step.entries[index];
    // At an image's positions, the sequence holds negative token ids. Those have no embedding, so upload the pad token
    // in their place.
    std::ranges::transform(std::span(sequence->tokens()).subspan(sequence->computed, count),
                           prompt_tokens.host(0) + row,
                           [&](TokenId token) { return token < 0 && spec_.vision ? spec_.vision->pad_token : token; });
    settings.prompt_starts[index + 1] = row += count;
    settings.lengths[index] = sequence->computed + count;
  }
  std::iota(settings.single_starts.begin(), settings.single_starts.end(), 0);
  rows.upload(0, 0, 1);
  prompt_tokens.upload(0, 0, row);
  upload_tables(0, step);
}

void StepBuffers::upload_round(const Round& round) {
  std::ranges::copy(round.inputs, round_inputs_.host(round.slot));
  round_inputs_.upload(round.slot, 0, round.inputs.size());
  upload_tables(round.slot, round.step);
}

void StepBuffers::upload_lists(int slot, const RuleLists& lists) const {
  const auto upload = [&](size_t offset, std::span<const std::byte> bytes) {
    std::ranges::copy(bytes, lists_.host(slot) + offset);
    lists_.upload(slot, offset, bytes.size());
  };
  upload(0, std::as_bytes(std::span(lists.seen)));
  upload(seen_bytes_, std::as_bytes(std::span(lists.masks)));
}

RoundRows StepBuffers::tree_rows() const {
  StepOutputs& out = *outputs.device();
  return {out.tree_tokens.data(), out.tree_starts.data(), rows.device()->lengths.data(), out.ancestors.data()};
}

RoundStart StepBuffers::round_start(const Round& round) const {
  return {round_inputs_.device(), outputs.device()->acceptances.data(), round.sequences()};
}

SampleArgs StepBuffers::sample_args(int count) const {
  return {.out = outputs.device()->choices.data(),
          .logits = logits_,
          .rows = count,
          .cap = spec_.target.logit_cap,
          .settings = rows.device()->sampling.data(),
          .masks = reinterpret_cast<const uint32_t*>(lists_.device() + seen_bytes_),
          .seen = reinterpret_cast<const SeenToken*>(lists_.device()),
          .recent = rows.device()->recent.data(),
          .shortlists = shortlists_};
}

DraftTree StepBuffers::tree(const Round& round, int sequence) const {
  const StepOutputs& out = *outputs.host(round.slot);
  const int first = out.tree_starts[sequence];
  const size_t count = out.tree_starts[sequence + 1] - first;
  return {first, {out.tree_tokens.data() + first, count}, {out.ancestors.data() + first, count}};
}

void StepBuffers::upload_tables(int slot, const Step& step) {
  std::vector<const SequencePages*> pages(step.entries.size());
  std::ranges::transform(step.entries, pages.begin(), [](const Step::Entry& entry) { return &entry.sequence->pages; });
  tables.upload(slot, pages);
  std::ranges::copy(step.advances, advances.host(slot));
  advances.upload(slot, 0, step.advances.size());
}

}  // namespace ampflash
