#include "engine/scheduler.h"

#include <algorithm>
#include <ranges>

namespace ampflash {
namespace {

// While others decode, a long prompt holds them up for no more than this many rows at a time.
constexpr int kSharedChunk = 512;
// A newcomer must leave everyone room for this many more tokens. Short sequences grow fastest, as their windows fill,
// and work that is preempted is done twice.
constexpr int kGrowthTokens = 512;

}  // namespace

void Scheduler::remove(RequestId id) {
  for (std::list<Sequence>* queue : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*queue, id, [](const Sequence& sequence) { return sequence.request().id; });
    if (found == queue->end()) continue;
    pool_.release(found->pages);
    queue->erase(found);
    return;
  }
}

std::optional<Step> Scheduler::next() {
  admit();
  std::optional<Step> step = prefilled_last_ ? plan_round() : plan_prefill();
  if (!step) step = prefilled_last_ ? plan_prefill() : plan_round();
  prefilled_last_ = step && !step->is_round();
  return step;
}

bool Scheduler::extend(const Step& round) {
  admit();
  if (round.sequences.size() != running_.size()) return false;
  return std::ranges::all_of(round.sequences, [&](Sequence* sequence) {
    const int reach = sequence->computed + limits_.lookahead;
    if (reach + 1 >= sequence->max_length() || !pool_.can_grow(sequence->pages, reach + limits_.lookahead))
      return false;
    pool_.grow(sequence->pages, reach + limits_.lookahead);
    return true;
  });
}

void Scheduler::advance(Sequence& sequence, int rows) {
  sequence.computed += rows;
  pool_.slide(sequence.pages, sequence.computed);
}

void Scheduler::admit() {
  if (waiting_.empty() || running() == limits_.max_running) return;
  if (!running_.empty()) {
    int64_t needed = coming_blocks(waiting_.front());
    for (const Sequence& sequence : running_) needed += coming_blocks(sequence);
    if (!running_.back().decoding || pool_.free_blocks() < needed) return;
  }
  running_.splice(running_.end(), waiting_, waiting_.begin());
}

int64_t Scheduler::coming_blocks(const Sequence& sequence) const {
  const int length = std::min(sequence.max_length(), sequence.length() + kGrowthTokens) + limits_.lookahead;
  const int64_t peak = pool_.layout().peak_blocks(length, sequence.decoding ? limits_.lookahead : limits_.min_chunk);
  return std::max<int64_t>(0, peak - sequence.pages.block_count());
}

std::optional<Step> Scheduler::plan_prefill() {
  if (running_.empty() || running_.back().decoding) return std::nullopt;
  Sequence& sequence = running_.back();
  const int most = std::min(sequence.length() - sequence.computed,
                            running() > 1 ? std::min(kSharedChunk, limits_.max_chunk) : limits_.max_chunk);
  // A chunk's sliding keys all take pages until it is done, so a full cache means shorter chunks.
  const auto sizes = std::views::iota(1, most + 1);
  const auto fits = [&](int rows) { return pool_.can_grow(sequence.pages, sequence.computed + rows); };
  const auto rows = static_cast<int>(std::ranges::partition_point(sizes, fits) - sizes.begin());
  if (rows == 0) return std::nullopt;
  pool_.grow(sequence.pages, sequence.computed + rows);
  return Step{{&sequence}, rows};
}

std::optional<Step> Scheduler::plan_round() {
  Step step;
  for (auto sequence = running_.begin(); sequence != running_.end() && sequence->decoding; ++sequence) {
    const int length = sequence->computed + limits_.lookahead;
    while (!pool_.can_grow(sequence->pages, length) && &running_.back() != &*sequence) preempt_youngest();
    if (!pool_.can_grow(sequence->pages, length)) {
      preempt_youngest();
      break;
    }
    pool_.grow(sequence->pages, length);
    step.sequences.push_back(&*sequence);
  }
  return step.sequences.empty() ? std::nullopt : std::optional(step);
}

// It keeps its tokens, and is prefilled again when there is room.
void Scheduler::preempt_youngest() {
  Sequence& sequence = running_.back();
  pool_.release(sequence.pages);
  sequence.computed = 0;
  sequence.decoding = false;
  waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
  ++preemptions_;
}

}  // namespace ampflash
