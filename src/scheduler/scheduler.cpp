#include "scheduler/scheduler.h"

#include <algorithm>
#include <ranges>
#include <stdexcept>
#include <utility>

#include "cache/disk/disk_cache.h"

namespace ampflash {
namespace {

// The most tokens in a prefill chunk while other requests decode, since they all wait for it.
constexpr int kSharedChunk = 512;
// A request is admitted only if the KV cache has room for it and every running request to grow by this many tokens.
// That avoids most preemptions, which cost copies to the host or a second prefill.
constexpr int kGrowthTokens = 512;
// The most waiting requests that a short prompt may overtake.
constexpr int kMostOvertaken = 8;
// Every step has room for at least this many tokens with a penalty or bias, summed over its sequences.
constexpr size_t kSeenTokensOfAnyStep = max_seen_tokens(0);
// A prefix cached only as a precaution (Reason::kFallback) is assumed to be reused by one prompt in this many. Its
// gain, which sets its eviction priority, is divided by this number.
constexpr int kFallbackOdds = 16;

bool is_prefilling(const Sequence& sequence) { return !sequence.decoding; }

}  // namespace

// S is the recurrent state's matrix, whose updates cannot be undone (see cache/layout.h). A round never advances it
// past `computed`, the tokens that the host has read and kept. So the state stays usable even if the round was queued
// before the host saw a stop, a cancellation or a refused token.
void Step::advance_states(const CacheLayout& layout, bool as_round) {
  if (!layout.has_state()) return;
  for (const auto& [sequence, rows] : entries) {
    const int from = sequence->pages.state.length;
    int to = sequence->computed;
    if (!as_round) {
      const bool may_be_saved = to + rows == sequence->prompt_length() || !sequence->resume_points_within(rows).empty();
      to = std::max(from, to + rows - (may_be_saved ? kStateTail : 0));
    } else if (to - from <= layout.state().most_deferred) {
      to = from;
    }
    advances.push_back({from, sequence->pages.state.length = to});
  }
}

void Scheduler::add(Sequence sequence) {
  if (keeps_prefixes_) {
    sequence.choose_resume_points(cache_.layout().has_state() ? kStateTail : kPromptTail);
    // The new prompt may share a prefix with an earlier one that is not yet prefilled. Have the earlier one cache that
    // prefix, so that the new one can reuse it.
    const auto compare = [&](Sequence& other) {
      if (other.decoding || !may_share(sequence, other)) return;
      other.note_fork(common_length(other.tokens(), sequence.reusable_text().tokens));
    };
    std::ranges::for_each(running_, compare);
    std::ranges::for_each(waiting_ | std::views::reverse | std::views::take(kMostOvertaken), compare);
  }
  waiting_.push_back(std::move(sequence));
}

void Scheduler::remove(RequestId id) {
  const auto has_id = [&](const Sequence& sequence) { return sequence.request().id == id; };
  if (const auto found = std::ranges::find_if(running_, has_id); found != running_.end()) {
    // Leave out the last token: a request with these same tokens would have to compute it anyway, to get its logits.
    const int length = std::min(found->computed, found->length() - 1);
    if (keeps_prefixes_) keep_prefix(*found, length - kPromptTail, length, final_gain(*found, length), false);
    cache_.release(found->pages);
    running_.erase(found);
  } else if (const auto queued = std::ranges::find_if(waiting_, has_id); queued != waiting_.end()) {
    if (&*queued == loading_) cancel_load();
    cache_.prefixes().unpark(id);
    waiting_.erase(queued);
  }
}

void Scheduler::remove_running() {
  while (!running_.empty()) remove(running_.front().request().id);
}

void Scheduler::forget_prefixes() {
  cancel_load();
  cache_.prefixes().clear();
  if (disk_ != nullptr) disk_->clear();
}

void Scheduler::poll_disk() {
  if (disk_ == nullptr) return;
  disk_->poll_writes();
  if (!is_loading()) return;
  const PrefixReader::Outcome outcome = disk_->reader().poll();
  if (outcome == PrefixReader::Outcome::kReading) return;
  loading_->skips_disk = outcome != PrefixReader::Outcome::kDamaged;
  loading_ = nullptr;
}

bool Scheduler::cancel_load() {
  if (is_loading()) disk_->reader().cancel();
  return std::exchange(loading_, nullptr) != nullptr;
}

std::optional<Step> Scheduler::next() {
  slide_windows();
  for (auto newcomer = choose_newcomer(); newcomer != waiting_.end(); newcomer = choose_newcomer()) {
    if (should_load(*newcomer)) {
      loading_ = &*newcomer;
      disk_->reader().start(newcomer->reusable_text());
    } else {
      admit(newcomer);
    }
  }
  while (!running_.empty()) {
    const int before = running();
    std::optional<Step> step = prefilled_last_ ? plan_round() : plan_prefill();
    if (!step) step = prefilled_last_ ? plan_prefill() : plan_round();
    if (step) {
      prefilled_last_ = !step->is_round();
      step->moves = cache_.take_moves();
      return step;
    }
    if (running() < before || cancel_load()) continue;
    // Nothing could be planned: all running sequences are in prefill, and the next chunk does not fit in the KV cache.
    if (running() == 1) throw std::logic_error("the cache is too small for the advertised length");
    preempt_youngest();
  }
  return std::nullopt;
}

std::optional<Step> Scheduler::extend(const Step& round) {
  if (std::ranges::any_of(running_, is_prefilling)) return std::nullopt;
  slide_windows();
  if (choose_newcomer() != waiting_.end()) return std::nullopt;
  Step step;
  for (Sequence& sequence : running_) {
    const int rows = limits_.lookahead;
    const bool is_in_round = std::ranges::count(round.entries, &sequence, &Step::Entry::sequence) > 0;
    const int reach = sequence.computed + (is_in_round ? rows : 0);
    if (reach + 1 >= sequence.max_length() || !cache_.can_grow(sequence.pages, reach + rows)) return std::nullopt;
    cache_.grow(sequence.pages, reach + rows);
    step.entries.push_back({&sequence, rows});
  }
  step.moves = cache_.take_moves();
  return step;
}

// This does not release the pages that have left the sliding window. They are released when the next step is planned,
// so a request that ends before then can still put them in the prefix cache.
void Scheduler::advance(Sequence& sequence, int rows) {
  for (const auto& [point, reason] : sequence.resume_points_within(rows)) {
    if (point < sequence.pages.state.length) continue;
    keep_prefix(sequence, point == sequence.prompt_length() ? point - kPromptTail : point, point,
                reason == Reason::kFallback ? point / kFallbackOdds : point, reason == Reason::kFork);
    sequence.saved = point;
  }
  if (sequence.saved > sequence.computed) cache_.unshare_state(sequence.pages);
  sequence.scored += static_cast<int>(sequence.tokens_to_score(rows).size());
  sequence.computed += rows;
  sequence.decoding |= sequence.rows_to_prefill() == 0;
}

// Releases the pages that have left the running sequences' sliding windows. Call this before counting free blocks.
void Scheduler::slide_windows() {
  for (Sequence& sequence : running_) cache_.slide(sequence.pages, sequence.computed);
}

// Whether two requests may share a cached prefix or a prefill step. Sharing changes rounding slightly, which lets one
// request affect another's output. So it is allowed only if prefix caching is on and their cache salts are equal.
bool Scheduler::may_share(const Sequence& one, const Sequence& other) const {
  return keeps_prefixes_ && one.request().cache_salt == other.request().cache_salt;
}

int Scheduler::chunk_limit() const {
  return std::ranges::all_of(running_, is_prefilling) ? limits_.max_chunk
                                                      : std::clamp(kSharedChunk, limits_.min_chunk, limits_.max_chunk);
}

int Scheduler::uncut_rows(const Sequence& sequence) const {
  return cache_.layout().has_state() ? sequence.rows_to_next_saved_state() : sequence.rows_to_prefill();
}

// Whether a request with `rows` tokens to prefill may start while other prompts are being prefilled.
bool Scheduler::may_join_prompts(const Sequence& newcomer, int rows) const {
  const int limit = chunk_limit();
  int step_rows = rows;
  for (const Sequence& other : running_) {
    if (!is_prefilling(other)) continue;
    if (other.rows_to_prefill() > limit) {
      // `other` needs several more steps. Only a much shorter prompt may take turns with it.
      if (rows > other.rows_to_prefill() / 2) return false;
    } else {
      // `other` can finish in one step. The newcomer must be able to share that step with all such prompts.
      step_rows += other.rows_to_prefill();
      if (step_rows > limit || !may_share(newcomer, other)) return false;
    }
  }
  return true;
}

// Picks the oldest waiting request that may start now, or whose prefix may now be read from disk.
Scheduler::Queue::iterator Scheduler::choose_newcomer() {
  if (running_.empty() && !is_loading()) return waiting_.begin();
  if (running() == limits_.max_running) return waiting_.end();
  auto candidate = waiting_.begin();
  for (int passed = 0; passed <= kMostOvertaken && candidate != waiting_.end(); ++passed, ++candidate) {
    if (is_loading() && (&*candidate == loading_ || has_more_on_disk(*candidate))) continue;
    if (should_load(*candidate)) return candidate;
    const Match match = cache_.prefixes().find(candidate->reusable_text());
    if (may_join_prompts(*candidate, candidate->length() - match.length) && !awaits_prefix(*candidate, match))
      return has_room_for(*candidate, match) ? candidate : waiting_.end();
  }
  return waiting_.end();
}

// Searching the disk cache's index can take milliseconds, and every step asks this for the waiting requests. So the
// answer is kept until the index changes.
int Scheduler::length_on_disk(const Sequence& newcomer) const {
  const DiskStore& store = disk_->store();
  if (newcomer.on_disk.version != store.version())
    newcomer.on_disk = {store.version(), store.find(newcomer.reusable_text()).length};
  return newcomer.on_disk.length;
}

// Whether `newcomer`'s longest prefix on disk is at least `min_tokens` longer than its longest prefix in memory.
bool Scheduler::has_more_on_disk(const Sequence& newcomer) const {
  if (newcomer.skips_disk) return false;
  const int to_beat = length_on_disk(newcomer) - disk_->store().spec().min_tokens;
  return to_beat >= 0 && cache_.prefixes().find(newcomer.reusable_text()).length <= to_beat;
}

// A prefix is read only when its request could start right afterwards. If the request kept waiting, the prefixes
// that are read for later requests could evict it.
bool Scheduler::should_load(const Sequence& newcomer) const {
  return disk_ != nullptr && has_room_for(newcomer, {}) && has_more_on_disk(newcomer) &&
         may_join_prompts(newcomer, newcomer.length() - length_on_disk(newcomer));
}

// Whether `newcomer` should wait, because a running prompt is about to compute a prefix that `newcomer` could reuse.
bool Scheduler::awaits_prefix(const Sequence& newcomer, const Match& match) const {
  const std::span<const TokenId> reusable = newcomer.reusable_text().tokens;
  return std::ranges::any_of(running_, [&](const Sequence& other) {
    if (other.decoding || !may_share(newcomer, other)) return false;
    const int shared = common_length(other.tokens(), reusable.first(reusable.size() - 1));
    return shared > other.computed && shared >= match.length + kShortestPrefix;
  });
}

bool Scheduler::has_room_for(const Sequence& newcomer, const Match& match) const {
  int needed = coming_blocks(newcomer, match.pages, 0) + static_cast<int>(match.pages.state.pages.size());
  for (const SequencePages::Run& run : match.pages.groups) {
    needed += static_cast<int>(std::ranges::count(run.pages, 0, &Page::users));
    // The newcomer may write to the prefix's last page. If another sequence uses that page, count a block for a copy.
    needed += !run.pages.empty() && run.pages.back()->users > 0 ? 1 : 0;
  }
  for (const Sequence& sequence : running_) needed += coming_blocks(sequence, sequence.pages, 1);
  if (is_loading()) needed += coming_blocks(*loading_, disk_->reader().pages(), 1);
  return needed <= pool().available_blocks();
}

// How many more KV cache blocks a sequence needs to grow by kGrowthTokens. A sliding-window layer needs fewer, since it
// reuses the blocks of pages that leave its window, unless another sequence uses them. `own_users` is the user count of
// a page that no other sequence uses: 1 if this sequence is running, 0 if it is waiting.
int Scheduler::coming_blocks(const Sequence& sequence, const SequencePages& pages, int own_users) const {
  const int length = std::min(sequence.max_length(), sequence.length() + kGrowthTokens) + limits_.lookahead;
  const int step_rows = sequence.decoding ? limits_.lookahead : limits_.min_chunk;
  if (pages.groups.empty()) return static_cast<int>(cache_.layout().peak_blocks(length, step_rows));
  int blocks = 0;
  for (size_t index = 0; index < pages.groups.size(); ++index) {
    const CacheGroup& group = cache_.layout().groups()[index];
    const SequencePages::Run& run = pages.groups[index];
    int more = ceil_div(length, group.page_tokens) - run.end_page();
    if (group.kind == CacheKind::kWindow) {
      const auto own = static_cast<int>(std::ranges::count(run.pages, own_users, &Page::users));
      more = std::min(more, group.peak_pages(length, step_rows) - own);
    }
    blocks += std::max(0, more);
  }
  return blocks;
}

void Scheduler::admit(Queue::iterator newcomer) {
  Sequence& sequence = *newcomer;
  PrefixIndex& prefixes = cache_.prefixes();
  Match match = prefixes.find(sequence.reusable_text());
  sequence.computed = sequence.saved = match.length;
  sequence.decoding = sequence.rows_to_prefill() == 0;
  if (sequence.preempted) {
    prefixes.unpark(sequence.request().id);
  } else {
    sequence.cached_tokens = match.length;
    if (disk_ != nullptr) {
      const DiskMatch on_disk = disk_->store().find(sequence.reusable_text());
      match.known = std::max(match.known, on_disk.known);
      disk_->store().note_use(sequence.reusable_text(), on_disk.length, sequence.resume_points());
    }
    if (match.known >= match.length + kShortestPrefix) sequence.note_fork(match.known);
    prefixes.note_use(sequence.reusable_text(), match.length, sequence.resume_points());
    if (keeps_prefixes_ && cache_.layout().has_state()) sequence.add_fallback_points();
  }
  sequence.pages = cache_.resume(std::move(match));
  running_.splice(running_.end(), waiting_, newcomer);
}

// Sends the newest running sequence back to the waiting queue. Its KV cache pages are kept, and move to host memory if
// the card needs the room. If they are evicted from there too, the sequence is prefilled again when it resumes.
void Scheduler::preempt_youngest() {
  Sequence& sequence = running_.back();
  if (sequence.computed > 0) {
    cache_.prefixes().park(sequence.text(sequence.computed),
                           sequence.pages.part(cache_.layout(), sequence.computed, sequence.computed));
  }
  cache_.release(sequence.pages);
  sequence.computed = 0;
  sequence.preempted = true;
  sequence.on_disk = {};
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
  ++preemptions_;
}

// Prefill steps alternate between the oldest unfinished prompt and the newest. The newest finishes soon, because a
// prompt is admitted beside a long one only if it is much shorter.
std::optional<Step> Scheduler::plan_prefill() {
  auto prompts = running_ | std::views::filter(is_prefilling);
  if (prompts.empty()) return std::nullopt;
  std::optional<Step> step = plan_chunk(oldest_prompts_turn_ ? prompts.front() : prompts.back());
  if (step) pack_prompts(*step);
  oldest_prompts_turn_ =
      step ? std::ranges::count(step->entries, &prompts.front(), &Step::Entry::sequence) == 0 : !oldest_prompts_turn_;
  return step;
}

// `step` holds one prompt's chunk. Adds the other prompts whose remaining tokens all fit in the step, so that they
// share one pass over the weights.
void Scheduler::pack_prompts(Step& step) {
  const Sequence& first = *step.entries.front().sequence;
  int free_rows = chunk_limit() - step.rows();
  size_t seen = first.rules.seen_count();
  for (Sequence& sequence : running_) {
    if (step.entries.size() == kMaxPackedPrompts) break;
    const int rows = uncut_rows(sequence);
    if (!is_prefilling(sequence) || &sequence == &first || rows > free_rows || !may_share(sequence, first)) continue;
    // Unlike `first`, an added prompt may not use the scratch blocks that the pool reserves for prefill.
    const int blocks = cache_.missing_blocks(sequence.pages, sequence.computed + rows);
    if (blocks > pool().free_blocks() + pool().idle_blocks()) continue;
    if (seen + sequence.rules.seen_count() > kSeenTokensOfAnyStep) continue;
    cache_.grow(sequence.pages, sequence.computed + rows);
    step.entries.push_back({&sequence, rows});
    free_rows -= rows;
    seen += sequence.rules.seen_count();
  }
}

std::optional<Step> Scheduler::plan_chunk(Sequence& sequence) {
  const int most = sequence.rows_before_cut_image(std::min(uncut_rows(sequence), chunk_limit()));
  std::vector<int> lasting;
  std::ranges::copy(sequence.resume_points_within(most) | std::views::keys, std::back_inserter(lasting));
  lasting.push_back(sequence.computed + most);
  if (cache_.grow_with_scratch(sequence.pages, lasting)) return Step{Step::Kind::kPrefill, {{&sequence, most}}};

  // The KV cache is too full for `most` tokens, so find the longest chunk that fits.
  const auto sizes = std::views::iota(1, most + 1);
  const auto fits = [&](int rows) {
    // available_blocks() also counts the scratch blocks, which are reserved for pages that last only during one chunk.
    // As a last resort, a chunk of up to `min_chunk` tokens may use them for its ordinary pages.
    const int blocks =
        rows <= limits_.min_chunk ? pool().available_blocks() : pool().free_blocks() + pool().idle_blocks();
    return cache_.missing_blocks(sequence.pages, sequence.computed + rows) <= blocks;
  };
  const int rows =
      sequence.rows_before_cut_image(static_cast<int>(std::ranges::partition_point(sizes, fits) - sizes.begin()));
  if (rows == 0) return std::nullopt;
  cache_.grow(sequence.pages, sequence.computed + rows);
  return Step{Step::Kind::kPrefill, {{&sequence, rows}}};
}

std::optional<Step> Scheduler::plan_round() {
  Step step;
  for (Sequence& sequence : running_) {
    if (is_prefilling(sequence)) continue;
    const int length = sequence.computed + limits_.lookahead;
    if (!cache_.can_grow(sequence.pages, length)) cancel_load();
    while (!cache_.can_grow(sequence.pages, length) && &running_.back() != &sequence) preempt_youngest();
    if (!cache_.can_grow(sequence.pages, length)) {
      preempt_youngest();
      break;
    }
    cache_.grow(sequence.pages, length);
    step.entries.push_back({&sequence, limits_.lookahead});
  }
  return step.entries.empty() ? std::nullopt : std::optional(step);
}

// How many tokens of prefill a later request would save if the first `length` tokens of this ended sequence were
// cached.
int Scheduler::final_gain(const Sequence& sequence, int length) const {
  // There may have been no room to cache the prompt's recurrent state, so ask the prefix cache how much it holds.
  if (cache_.layout().has_state()) return length - cache_.prefixes().find(sequence.text(length + 1)).length;
  // If the sequence got past its prompt, the prompt is normally cached already, so only the reply counts.
  return length > sequence.prompt_length() ? length - sequence.prompt_length() : length;
}

// Puts the sequence's first `length` tokens in the prefix cache. Enough sliding-window pages are kept, if they still
// exist, for a later prompt to resume from any position between `first` and `length`.
void Scheduler::keep_prefix(const Sequence& sequence, int first, int length, int gain, bool is_fork) {
  cache_.prefixes().keep(sequence.text(length), sequence.pages.part(cache_.layout(), first, length), gain, is_fork);
}

}  // namespace ampflash
