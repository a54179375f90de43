#include "engine/stepper.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "core/errors.h"

namespace ampflash {
namespace {

Token token_of(const Sampled& choice, int top_count) {
  if (!std::isfinite(choice.log_total)) {
    throw Error("the model's logits are not finite; its weights may be damaged, so download them again");
  }
  Token token{choice.token, choice.logit - choice.log_total};
  for (int i = 0; i < top_count; ++i)
    token.top.emplace_back(choice.top_ids[i], choice.top_logits[i] - choice.log_total);
  return token;
}

Event commit(Sequence& sequence, Outcome outcome) {
  Event event{.request_id = sequence.request().id,
              .drafted = outcome.drafted,
              .drafts = std::move(outcome.drafts),
              .cached_tokens = sequence.cached_tokens};
  sequence.decoding = true;
  for (const Sampled& choice : outcome.choices) {
    event.tokens.push_back(token_of(choice, sequence.request().top_logprobs));
    event.finish = sequence.append(choice.token);
    if (event.finish != Finish::kNotYet) break;
  }
  event.accepted = static_cast<int>(std::min(event.tokens.size(), outcome.choices.size() - 1));
  return event;
}

}  // namespace

Stepper::Stepper(EngineSpec spec)
    : blueprint_(std::move(spec)),
      plan_(make_plan(blueprint_, describe_devices(blueprint_.spec.placement.devices))),
      ranks_(blueprint_.spec.placement, int64_t{kMaxLogitRows} * blueprint_.spec.target.decoder.hidden_size),
      scheduler_(blueprint_.layout, plan(), blueprint_.limits),
      workers_(ranks_.size()) {
  ranks_.on_each([&](Rank& rank) {
    workers_[rank.shard.index] = std::make_unique<Worker>(blueprint_, rank, plan_.footprints[rank.shard.index], plan(),
                                                          ranks_.threads_per_rank());
  });
}

Stepper::~Stepper() { ranks_.disconnect(); }

Stats Stepper::stats() const {
  Stats stats = totals_;
  stats.running = scheduler_.running();
  stats.waiting = scheduler_.waiting();
  stats.cache_usage = scheduler_.cache_usage();
  stats.preemptions = scheduler_.preemptions();
  return stats;
}

void Stepper::add(Request request) {
  scheduler_.add({std::move(request), spec().target.vocab_size, plan().max_model_len});
}

void Stepper::set_draft_embedding_scale(float scale) {
  ranks_.on_each([&](Rank& rank) { workers_[rank.shard.index]->set_draft_embedding_scale(scale); });
}

std::vector<Event> Stepper::step() {
  const auto start = std::chrono::steady_clock::now();
  const std::optional<Step> step = scheduler_.next();
  if (!step) return {};
  std::vector<Outcome> outcomes;
  ranks_.on_each([&](Rank& rank) {
    std::vector<Outcome> found = workers_[rank.shard.index]->run(*step);
    if (rank.shard.index == 0) outcomes = std::move(found);
  });

  std::vector<Event> events;
  for (size_t index = 0; index < outcomes.size(); ++index) {
    Sequence& sequence = *step->sequences[index];
    const auto chosen = static_cast<int>(outcomes[index].choices.size());
    scheduler_.advance(sequence, step->is_round() ? chosen : step->prefill_rows);
    if (chosen == 0) continue;
    events.push_back(commit(sequence, std::move(outcomes[index])));
    if (events.back().finish != Finish::kNotYet) scheduler_.remove(events.back().request_id);
  }

  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  (step->is_round() ? totals_.round_seconds : totals_.prefill_seconds) += elapsed.count();
  totals_.rounds += step->is_round() ? 1 : 0;
  totals_.prefill_tokens += step->prefill_rows;
  return events;
}

}  // namespace ampflash
