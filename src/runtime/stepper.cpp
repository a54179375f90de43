#include "runtime/stepper.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>
#include <utility>

#include "cache/disk/disk_cache.h"
#include "core/start_progress.h"

namespace ampflash {
namespace {

// The time limit for computing the grammar masks of one sequence's draft tokens. It is needed because all other
// requests wait meanwhile. Draft tokens that have no mask by then are dropped.
constexpr std::chrono::milliseconds kMaskTime{10};

Token token_of(const Sampled& choice, int top_count) {
  Token token{choice.token, choice.logit - choice.log_total};
  for (int i = 0; i < top_count; ++i)
    token.top.emplace_back(choice.top_ids[i], choice.top_logits[i] - choice.log_total);
  return token;
}

void fail_for_bad_logits(Event& event) {
  event.finish = Finish::kError;
  event.error = "the model's logits are not finite; if that recurs its weights are damaged, so download them again";
  event.internal = true;
}

void add_prompt_logprobs(Event& event, std::span<const PromptScore> scores, int top_count) {
  for (const auto& [sampled, rank] : scores) {
    if (!std::isfinite(sampled.log_total)) {
      fail_for_bad_logits(event);
      return;
    }
    event.prompt_logprobs.push_back(token_of(sampled, top_count));
    event.prompt_logprobs.back().rank = rank;
  }
}

Event event_of(const Sequence& sequence) {
  return {.request_id = sequence.request().id,
          .cached_tokens = sequence.cached_tokens,
          .prefill_seconds = sequence.prefill_seconds};
}

double seconds_at(std::chrono::steady_clock::time_point time) {
  return std::chrono::duration<double>(time.time_since_epoch()).count();
}

// Appends the chosen tokens to the sequence. Stops after a token that ends the reply, or before one that the request's
// grammar refuses.
Event commit(Sequence& sequence, const std::vector<const Sampled*>& choices) {
  Event event = event_of(sequence);
  for (const Sampled* choice : choices) {
    if (!std::isfinite(choice->log_total)) {
      fail_for_bad_logits(event);
      break;
    }
    if (!sequence.rules.admits(choice->token)) break;
    event.tokens.push_back(token_of(*choice, sequence.request().top_logprobs));
    event.finish = sequence.append(choice->token);
    if (event.finish != Finish::kNotYet) break;
    sequence.rules.note(choice->token);
  }
  if (const std::optional<std::string>& failure = sequence.rules.failure(); failure && !event.internal) {
    event.finish = Finish::kError;
    event.error = *failure;
  }
  event.accepted = static_cast<int>(std::min(event.tokens.size(), choices.size() - 1));
  return event;
}

}  // namespace

Stepper::Stepper(EngineSpec spec)
    : planned_(std::move(spec)),
      ranks_(planned_.spec.placement, int64_t{kMaxLogitRows} * all_reduced_width(planned_.spec.target.decoder)),
      scheduler_(planned_.layout, plan(), planned_.limits),
      runners_(ranks_.size()),
      planner_(planned_.drafter.limits, planned_.spec.target.vocab_size, planned_.spec.forced_acceptance,
               plan().prefix_caching, std::move(planned_.spec.token_texts)) {
  start_progress.begin(plan().weight_bytes * std::ssize(runners_));
  ranks_.on_each([&](Rank& rank) {
    const int index = rank.shard.index;
    runners_[index] =
        std::make_unique<ModelRunner>(planned_, rank, planned_.footprints[index], plan(), ranks_.threads_per_rank());
  });
  const Decoder& decoder = first_runner().target().decoder;
  if (decoder.weights_read().experts > 0)
    counted_layers_ = std::min(kCountedLayers, static_cast<int>(decoder.layers().size()));
}

// Aborts the collectives before the members free their device memory. Freeing waits for the card's queued work, so a
// stuck collective would otherwise hang the destructor.
Stepper::~Stepper() { ranks_.disconnect(); }

Stats Stepper::stats() const {
  Stats stats = totals_;
  stats.busy = !idle();
  stats.running = scheduler_.running();
  stats.waiting = scheduler_.waiting();
  stats.cache_usage = scheduler_.cache_usage();
  stats.preemptions = scheduler_.preemptions();
  if (disk_) stats.disk = disk_->stats();
  return stats;
}

std::chrono::milliseconds Stepper::time_to_next_step() const {
  using std::chrono_literals::operator""ms;
  if (scheduler_.is_loading() && scheduler_.running() == 0 && !queued_) return 1ms;
  if (!idle()) return 0ms;
  // The disk cache's writes start in steps, so an idle engine takes steps too: every 2 ms while writes are under
  // way, and otherwise every 10 s, to start any that the disk cache's rate limit has held back.
  return disk_ && disk_->stats().busy ? 2ms : 10'000ms;
}

void Stepper::open_disk_cache(const std::string& tuning) {
  if (!spec().disk_cache || !plan().prefix_caching) return;
  CacheMemory memory{.apply = [this](const CacheMoves& moves) {
    apply(moves);
    std::vector<Fence> fences(runners_.size());
    ranks_.on_each([&](Rank& rank) { fences[rank.shard.index] = rank.backend->fence(); });
    return fences;
  }};
  for (const std::unique_ptr<ModelRunner>& runner : runners_) memory.ranks.push_back(&runner->rank_cache());
  DiskCacheSpec own = *spec().disk_cache;
  own.identity += tuning;
  disk_ = std::make_unique<DiskCache>(own, scheduler_.cache(), std::move(memory));
  scheduler_.use_disk(*disk_);
}

void Stepper::flush_disk_cache() {
  scheduler_.cancel_load();
  if (disk_) disk_->flush();
}

void Stepper::shut_down() {
  scheduler_.remove_running();
  flush_disk_cache();
}

void Stepper::cancel(RequestId id) {
  discard_queued_rows(id);
  planner_.forget(id);
  scheduler_.remove(id);
}

std::vector<Event> Stepper::step() {
  const auto lap = [&] {
    const auto start = std::exchange(clock_, std::chrono::steady_clock::now());
    return std::chrono::duration<double>(clock_ - start).count();
  };
  scheduler_.poll_disk();
  std::optional<Round> round = std::exchange(queued_, std::nullopt);
  if (!round) {
    lap();
    std::optional<Step> step = scheduler_.next();
    if (!step) return {};
    if (!step->is_round()) {
      step->advance_states(planned_.layout, false);
      std::vector<Event> events = prefill(*step);
      totals_.prefill_seconds += lap();
      totals_.prefill_tokens += step->rows();
      return events;
    }
    round = queue_round(std::move(*step), false);
  }
  if (std::optional<Step> next = RoundPlanner::can_follow(*round) ? scheduler_.extend(round->step) : std::nullopt) {
    queued_ = queue_round(std::move(*next), true);
  }
  std::vector<Event> events = read_round(*round);
  totals_.round_seconds += lap();
  ++totals_.rounds;
  return events;
}

// Pins the host memory that `moves` needs. All ranks must have done so before any starts a step (see RankCache).
void Stepper::prepare(const CacheMoves& moves) {
  if (moves.host_blocks > 0) on_each_runner([&](ModelRunner& runner) { runner.rank_cache().prepare(moves); });
}

void Stepper::apply(const CacheMoves& moves) {
  prepare(moves);
  on_each_runner([&](ModelRunner& runner) { runner.rank_cache().apply(moves); });
}

std::vector<Event> Stepper::prefill(const Step& step) {
  prepare(step.moves);
  std::vector<RoundInput> inputs(step.entries.size());
  RuleLists lists;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (step.entries[index].ends_prompt()) step.entries[index].sequence->rules.describe_first(inputs[index], lists);
  }
  Prefilled result;
  on_each_runner([&](ModelRunner& runner) {
    Prefilled own = runner.prefill(step, inputs, lists);
    if (&runner == &first_runner()) result = std::move(own);
  });
  std::vector<Event> events;
  for (size_t index = 0; index < inputs.size(); ++index) {
    Sequence& sequence = *step.entries[index].sequence;
    const bool has_token = step.entries[index].ends_prompt();
    scheduler_.advance(sequence, step.entries[index].rows);
    if (sequence.prefill_began == 0) sequence.prefill_began = seconds_at(clock_);
    sequence.prefill_seconds = seconds_at(std::chrono::steady_clock::now()) - sequence.prefill_began;
    Event event = has_token ? commit(sequence, {&result.choices[index]}) : event_of(sequence);
    event.prefilled = sequence.computed;
    add_prompt_logprobs(event, result.scores[index], sequence.request().prompt_logprobs.value_or(0));
    if (has_token || !result.scores[index].empty() || sequence.request().reports_progress)
      events.push_back(std::move(event));
    planner_.index(sequence);
  }
  remove_ended(events);
  return events;
}

Round Stepper::queue_round(Step step, bool behind) {
  prepare(step.moves);
  totals_.rounds_ahead += behind ? 1 : 0;
  Round round = planner_.plan(std::move(step), behind);
  round.step.advance_states(planned_.layout, true);
  on_each_runner([&](ModelRunner& runner) {
    runner.queue_verification(round);
    round.has_grammar ? runner.wait_for_drafts() : runner.queue_acceptance(round);
  });
  if (!round.has_grammar) return round;
  for (int index = 0; index < round.sequences(); ++index) {
    TokenRules& rules = round.step.entries[index].sequence->rules;
    if (!rules.masks_every_row()) continue;
    rules.write_masks(first_runner().buffers().tree(round, index), round.lists,
                      std::chrono::steady_clock::now() + kMaskTime);
  }
  on_each_runner([&](ModelRunner& runner) { runner.queue_acceptance(round); });
  return round;
}

std::vector<Event> Stepper::read_round(const Round& round) {
  on_each_runner([&](ModelRunner& runner) { runner.wait_for_acceptance(round); });
  if (counted_layers_ > 0) count_experts(round);
  std::vector<Event> events;
  for (int index = 0; index < round.sequences(); ++index) {
    Sequence* sequence = round.step.entries[index].sequence;
    if (sequence == nullptr) continue;
    const auto [acceptance, row_choices] = first_runner().outcome(round, index);
    const auto rows = static_cast<int>(row_choices.size());
    std::vector<const Sampled*> choices;
    for (int depth = 0; depth < acceptance.count && sequence->rules.covers(acceptance.rows[depth]); ++depth) {
      choices.push_back(&row_choices[acceptance.rows[depth]]);
    }
    planner_.note_acceptance(sequence->request().id, rows, acceptance);
    Event event = commit(*sequence, choices);
    scheduler_.advance(*sequence, static_cast<int>(event.tokens.size()));
    // Index the reply's last tokens too, so that prompt lookup can draft from them in later requests.
    if (event.finish != Finish::kNotYet) planner_.index(*sequence);
    if (sequence->rules.has_refused()) {
      ++totals_.refused_tokens;
      discard_queued_rows(event.request_id);
    }
    if (event.tokens.empty() && event.finish == Finish::kNotYet) continue;
    event.drafted = rows - 1;
    if (round.drafts() && sequence->request().trace_drafts) event.drafts = first_runner().traced_drafts(round, index);
    events.push_back(std::move(event));
  }
  remove_ended(events);
  return events;
}

void Stepper::count_experts(const Round& round) {
  const StepOutputs& outputs = *first_runner().buffers().outputs.host(round.slot);
  const auto counts = std::span(outputs.distinct_experts).first(counted_layers_);
  const double mean = std::accumulate(counts.begin(), counts.end(), 0.0) / counted_layers_;
  planner_.note_experts(round, outputs.tree_starts[round.sequences()], mean);
  totals_.distinct_experts += mean;
}

// Ignores this request's results from the next decoding round, if that is already queued on the device. The round still
// computes them, which is harmless: it writes to the KV cache only past the sequence's end, and never advances a
// recurrent state past that end. The round after it is not queued ahead of time, so it starts from the tokens that the
// host has kept, not from the ignored ones.
void Stepper::discard_queued_rows(RequestId id) {
  if (!queued_) return;
  for (Step::Entry& entry : queued_->step.entries) {
    if (entry.sequence != nullptr && entry.sequence->request().id == id) entry.sequence = nullptr;
  }
}

void Stepper::remove_ended(const std::vector<Event>& events) {
  for (const Event& event : events) {
    if (event.finish != Finish::kNotYet) cancel(event.request_id);
  }
  // An `internal` error means NaN or infinite logits, so the prefix cache may hold corrupt keys.
  if (std::ranges::any_of(events, &Event::internal)) forget_prefixes();
}

void Stepper::forget_prefixes() {
  scheduler_.forget_prefixes();
  planner_.forget_ended_requests();
}

}  // namespace ampflash
