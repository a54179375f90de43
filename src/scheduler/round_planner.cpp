#include "scheduler/round_planner.h"

#include <algorithm>
#include <utility>

namespace ampflash {
namespace {

// For benchmarks: how many draft tokens to accept in round number `round`, so that the mean number of tokens that a
// round adds to the reply is `length`.
int forced_drafts(double length, int64_t round) {
  const auto total = [&](int64_t rounds) { return static_cast<int64_t>((length - 1) * static_cast<double>(rounds)); };
  return static_cast<int>(total(round + 1) - total(round));
}

// An upper bound on the sequences' lengths in this round (256 or 1,024 tokens), or 0 for none. With a bound, attention
// launches fewer thread blocks that have no keys to read. Each bound needs its own CUDA graphs, so only batches of more
// than four sequences, which gain most, get one.
int length_bound(const Step& step) {
  if (step.entries.size() <= 4) return 0;
  int longest = 0;
  // Add `rows` twice: once for this round, and once for the previous round, which may still be running and is then not
  // yet counted in `computed`.
  for (const auto& [sequence, rows] : step.entries) longest = std::max(longest, sequence->computed + 2 * rows);
  return longest <= 256 ? 256 : longest <= 1024 ? 1024 : 0;
}

NgramLookup::Text text_of(const Sequence& sequence) {
  const Request& request = sequence.request();
  return {request.id, request.cache_salt, sequence.tokens(), static_cast<size_t>(sequence.prompt_length())};
}

}  // namespace

RoundPlanner::RoundPlanner(const DrafterLimits& drafter, int vocab_size, double forced_acceptance, bool prefix_caching,
                           std::vector<std::string> token_texts)
    : drafter_(drafter),
      vocab_size_(vocab_size),
      forced_acceptance_(forced_acceptance),
      lookup_({drafter.min_match, drafter.max_match, prefix_caching ? kKeptLookupTokens : 0},
              drafter.max_match > 0 ? std::move(token_texts) : std::vector<std::string>{}) {}

Round RoundPlanner::plan(Step step, bool behind) {
  for (const Step::Entry& entry : step.entries) {
    const auto id = entry.sequence->request().id;
    if (!records_.contains(id)) records_.emplace(id, overall_.fresh());
  }
  // Sort the sequences that ran longest ago to the front. A round that cannot hold all sequences drops those at the
  // back, so they take turns.
  std::ranges::stable_sort(step.entries, {}, [&](Step::Entry entry) {
    const Record& record = records_.at(entry.sequence->request().id);
    return std::pair(record.last_round, record.index);
  });
  step.entries.resize(fitting_sequences(step));
  Round round{.step = std::move(step), .slot = static_cast<int>(planned_ % 2)};
  for (const auto& [sequence, rows] : round.step.entries) {
    const int max_drafts = drafter_.depth > 0 ? sequence->request().max_drafts : 0;
    Record& record = records_.at(sequence->request().id);
    if (looks_up(*sequence) && std::exchange(record.looked_up_length, sequence->length()) != sequence->length())
      record.ngram = lookup_.draft(text_of(*sequence));
    const bool is_behind = behind && record.last_round == planned_ - 1;
    round.inputs.push_back({.cached = sequence->computed,
                            .anchor = sequence->tokens().back(),
                            .behind = is_behind,
                            .shift = is_behind ? record.index - round.sequences() : 0,
                            .max_drafts = max_drafts,
                            .forced = forced_acceptance_ > 0 ? forced_drafts(forced_acceptance_, record.rounds) : -1,
                            .ngram = record.ngram});
  }
  round.max_length = length_bound(round.step);
  round.drafts_rare_tokens =
      std::ranges::any_of(round.step.entries, [&](Step::Entry entry) { return needs_rare_tokens(*entry.sequence); });
  round.shape = choose_shape(round);
  for (int index = 0; const auto& [sequence, rows] : round.step.entries) {
    Record& record = records_.at(sequence->request().id);
    record.last_round = planned_;
    record.index = index++;
    ++record.rounds;
    record.drafts.note_queued(round.drafts());
    round.has_grammar |= sequence->rules.masks_every_row();
    round.is_traced |= sequence->request().trace_drafts;
  }
  overall_.note_queued(round.drafts());
  if (round.has_grammar) round.lists.masks.resize(size_t{1} * round.shape.rows * mask_words(vocab_size_));
  for (int index = 0; index < round.sequences(); ++index) {
    round.step.entries[index].sequence->rules.describe(round.inputs[index], round.lists);
  }
  ++planned_;
  return round;
}

bool RoundPlanner::can_follow(const Round& round) {
  const auto may_go_on = [](Step::Entry entry) {
    return entry.sequence != nullptr && entry.sequence->request().queue_ahead;
  };
  return !round.has_grammar && std::ranges::all_of(round.step.entries, may_go_on);
}

void RoundPlanner::note_acceptance(RequestId id, int rows, const Acceptance& acceptance) {
  records_.at(id).drafts.note_acceptance(rows, acceptance);
  overall_.note_acceptance(rows, acceptance);
  allowance_.note_accepted(acceptance.count - 1);
}

void RoundPlanner::index(const Sequence& sequence) {
  if (looks_up(sequence)) lookup_.read(text_of(sequence));
}

void RoundPlanner::forget(RequestId id) {
  records_.erase(id);
  lookup_.end(id);
}

// How many of the step's sequences, counted from the first, fit in one round. Each sequence has a list of the tokens
// with a penalty or bias, and a round has room for max_seen_tokens() of those in all.
size_t RoundPlanner::fitting_sequences(const Step& step) const {
  size_t seen = 0;
  const auto first_too_many = std::ranges::find_if(step.entries, [&](Step::Entry entry) {
    return (seen += entry.sequence->rules.seen_count()) > max_seen_tokens(vocab_size_);
  });
  return first_too_many - step.entries.begin();
}

bool RoundPlanner::looks_up(const Sequence& sequence) const {
  return drafter_.max_match > 0 && sequence.request().max_drafts > 0 && !sequence.request().judges_drafter;
}

// Whether the drafter's LM head should cover the rare tokens (DrafterLimits::rare_tokens) for this sequence. Skipping
// them is faster, but loses too many drafts if the latest tokens are often rare, as in a language other than English.
// Benchmarks with forced acceptance and autotuning's requests always skip them: their text may be nonsense, but should
// be timed like English.
bool RoundPlanner::needs_rare_tokens(const Sequence& sequence) const {
  constexpr int kLatest = 64;
  constexpr int kFewestRare = 3;
  const Range rare = drafter_.rare_tokens;
  if (rare.count == 0 || forced_acceptance_ > 0 || sequence.request().judges_drafter) return false;
  const auto is_rare = [&](TokenId token) { return token >= rare.first && token - rare.first < rare.count; };
  return std::ranges::count_if(std::span(sequence.tokens()).last(std::min(kLatest, sequence.length())), is_rare) >=
         kFewestRare;
}

TreeShape RoundPlanner::choose_shape(Round& round) {
  const int count = round.sequences();
  std::vector<RowDemand> demands;
  int fixed_rows = 0;
  bool all_fixed = drafter_.trees;
  for (int index = 0; index < count; ++index) {
    const Request& request = round.step.entries[index].sequence->request();
    const RoundInput& input = round.inputs[index];
    const int most = drafter_.lookup_only && input.ngram.count == 0 ? 0 : drafter_.trees ? kMaxDepth : drafter_.depth;
    demands.push_back(
        {&records_.at(request.id).drafts, input.ngram.matched, input.cached, std::min(input.max_drafts, most)});
    fixed_rows += request.tree_rows;
    all_fixed &= request.tree_rows > 0;
  }
  if (std::ranges::any_of(demands, &RowDemand::max_drafts) && 2 * count <= kMaxLogitRows) {
    const int chain_rows = std::min(1 + drafter_.depth, kMaxLogitRows / count);
    // Verifying a few more rows is nearly free in a dense model, but not in one with experts. So experts rule out
    // `keeps_chains`, except in a benchmark with forced acceptance.
    const bool keeps_chains = !drafter_.trees && (!costs_.has_experts() || forced_acceptance_ > 0);
    // Skip the cost model and draft full-length chains if the autotuner is measuring the drafter, or if `keeps_chains`
    // holds and the batch is small.
    if (round.step.entries[0].sequence->request().judges_drafter ||
        (keeps_chains && count * chain_rows <= kMaxTreeRows)) {
      return {count * chain_rows, chain_rows};
    }
    if (all_fixed) return shape_for(count, std::min(fixed_rows, kMaxLogitRows));
  }
  return choose_by_costs(round, demands);
}

TreeShape RoundPlanner::choose_by_costs(Round& round, std::span<RowDemand> demands) {
  RoundCosts costs = costs_;
  if (round.drafts_rare_tokens) costs.drafter_bytes += costs.rare_token_bytes;
  if (!allowance_.allows_drafts()) {
    for (RowDemand& demand : demands) demand.max_drafts = 0;
  }
  const auto [sequences, rows] = choose_rows(demands, drafter_, costs);
  round.step.entries.resize(sequences);
  round.inputs.resize(sequences);
  if (costs.has_experts()) {
    int64_t context = 0;
    for (const RoundInput& input : round.inputs) context += input.cached;
    allowance_.note_queued(sequences, costs.seconds(sequences, rows, draft_work(drafter_, sequences, rows), context),
                           costs.seconds(sequences, sequences, {}, context));
  }
  return shape_for(sequences, rows);
}

TreeShape RoundPlanner::shape_for(int sequences, int rows) const {
  const int average = ceil_div(rows, sequences);
  const int most = std::min({kMaxTreeRows, rows - sequences + 1, kMostTimesAverageRows * average});
  if (drafter_.trees) return {rows, most, most > 2};
  const int longest = std::min(1 + drafter_.depth, drafter_.lookup_only ? most : average);
  return {std::min(rows, sequences * longest), longest};
}

}  // namespace ampflash
