#include "simulated_engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <set>

#include "backend/cpu_backend.h"
#include "core/errors.h"

namespace ampflash {
namespace {

constexpr int kVocabSize = 1000;
constexpr uint64_t kJunk = 0;

uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ (value + 1)) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 29);
}

TokenId token_after(uint64_t hash) { return static_cast<TokenId>(hash % kVocabSize); }

MemoryPlan plan_for(const SimulatedSetup& setup, const CacheLayout& layout) {
  const MemoryNeeds needs{0, 0, setup.max_length, 100, setup.limits.lookahead, setup.limits.min_chunk};
  const auto plan = [&](int blocks) {
    const MemoryOptions options{.max_model_len = setup.max_length,
                                .cache_bytes = blocks * layout.block_bytes(),
                                .prefix_caching = setup.prefix_caching,
                                .host_cache_bytes = setup.host_blocks * layout.block_bytes()};
    return plan_memory({{"", true, 1L << 40, 1L << 40}}, options, needs, layout);
  };
  for (int blocks = 1;; ++blocks) {
    try {
      return plan(plan(blocks).blocks + setup.spare_blocks);
    } catch (const Error&) {
      continue;
    }
  }
}

// Finds a position's first key and last value as a kernel would, through the page table. Checking both catches
// overlaps.
std::pair<uint64_t*, uint64_t*> first_key_and_last_value(const PagedCache& cache, int heads, int position) {
  const int64_t page = cache.table.pages[position / cache.table.page_tokens & cache.table.index_mask];
  const auto locate = [&](const PagedTensor& tensor, int head) {
    return reinterpret_cast<uint64_t*>(static_cast<Bf16*>(tensor.data) + page * tensor.page_stride +
                                       position % cache.table.page_tokens * tensor.token_stride +
                                       head * tensor.head_stride);
  };
  return {locate(cache.k, 0), locate(cache.v, heads - 1)};
}

using Content = std::function<uint64_t(int position)>;

// Runs the rows from `first` to `end` through one recurrent layer, as kernels/delta_net.h specifies. S holds the hash
// of its last token, at both of its ends. Returns false if S or the log holds anything but the expected content.
bool run_state(const RecurrentCache& cache, int64_t matrix_bytes, StateAdvance advance, int first, int end,
               bool is_round, const Content& content) {
  const std::span matrix(reinterpret_cast<uint64_t*>(cache.state(0)), matrix_bytes / sizeof(uint64_t));
  const std::span log(matrix.data() + matrix.size(), cache.table.page_tokens);
  const auto entry = [&](int at) -> uint64_t& { return log[at % log.size()]; };
  const auto resumes = [&](int length, int log_end) {
    return (length == 0 || (matrix.front() == content(length - 1) && matrix.back() == matrix.front())) &&
           std::ranges::all_of(std::views::iota(std::max(0, length - kDeltaHistory), log_end),
                               [&](int at) { return entry(at) == content(at); });
  };
  if (advance.from > std::min(first, advance.to) || advance.to > (is_round ? first : end)) return false;
  if (!resumes(advance.from, first)) return false;
  for (int at = std::max(first, advance.to - kDeltaHistory); at < end; ++at) entry(at) = content(at);
  if (is_round && !resumes(advance.from, end)) return false;
  if (advance.to > advance.from) matrix.front() = matrix.back() = content(advance.to - 1);
  return resumes(advance.to, end);
}

}  // namespace

SimulatedEngine::SimulatedEngine(SimulatedSetup setup)
    : setup_(std::move(setup)),
      random_(setup_.seed),
      layout_(setup_.layers, setup_.max_length + setup_.limits.lookahead,
              std::max(setup_.limits.max_chunk, 2 * setup_.limits.lookahead), setup_.limits.lookahead),
      plan_(plan_for(setup_, layout_)),
      backend_(make_cpu_backend(1)),
      memory_(*backend_, plan_),
      table_memory_(backend_->allocate(round_up<size_t>(layout_.table_size() * sizeof(int32_t), 256))),
      tables_(*backend_, table_memory_, layout_, 1),
      scheduler_(layout_, plan_, setup_.limits) {
  std::memset(memory_.blocks(), 0, plan_.cache_bytes);
  if (!setup_.disk) return;
  const auto apply = [this](const CacheMoves& moves) {
    memory_.apply(moves);
    return std::vector<Fence>();
  };
  disk_ = std::make_unique<DiskCache>(*setup_.disk, scheduler_.cache(), CacheMemory{{&memory_}, apply});
  scheduler_.use_disk(*disk_);
}

RequestId SimulatedEngine::submit(Request request) {
  const RequestId id = request.id = std::ssize(records_);
  records_.push_back({request.prompt});
  uint64_t hash = std::hash<std::string>{}(request.cache_salt + (setup_.disk ? setup_.disk->identity : ""));
  for (const TokenId token : request.prompt) hashes_[id].push_back(hash = mix(hash, token));
  scheduler_.add({std::move(request), kVocabSize, setup_.max_length});
  return id;
}

void SimulatedEngine::cancel(RequestId id) {
  discard_queued_rows(id);
  scheduler_.remove(id);
  hashes_.erase(id);
}

Step SimulatedEngine::step() {
  scheduler_.poll_disk();
  // These steps take microseconds. Now and then, let the disk cache's threads catch up.
  if (disk_ && (scheduler_.running() == 0 || ++steps_ % 16 == 0))
    std::this_thread::sleep_for(std::chrono::microseconds(20));
  std::optional<Round> round = std::exchange(queued_, std::nullopt);
  if (!round) {
    Step step = scheduler_.next().value_or(Step{});
    EXPECT_EQ(step.entries.empty(), (disk_ ? scheduler_.running() : open()) == 0);
    if (step.entries.empty()) return step;
    if (!step.is_round()) {
      start(step);
      run_prefill(step);
      return step;
    }
    round = queue_round(std::move(step), nullptr);
  }
  const bool may_follow = std::ranges::all_of(round->step.entries, &Step::Entry::sequence) && random_() % 4 != 0;
  if (std::optional<Step> next = may_follow ? scheduler_.extend(round->step) : std::nullopt) {
    queued_ = queue_round(std::move(*next), &*round);
    ++extended_rounds;
  }
  read_round(*round);
  return round->step;
}

void SimulatedEngine::finish_all() {
  for (int steps = 0; (open() > 0 || queued_) && !::testing::Test::HasFailure(); ++steps) {
    ASSERT_LT(steps, 100'000) << "no progress";
    step();
  }
}

void SimulatedEngine::settle() {
  do {
    step();
  } while (disk_->stats().busy);
}

const SimulatedEngine::Record& SimulatedEngine::complete(Request request) {
  const RequestId id = submit(std::move(request));
  finish_all();
  return record(id);
}

void SimulatedEngine::drop_recorded_tokens() {
  for (Record& record : records_) {
    record.tokens = std::vector<TokenId>();
    record.scored = std::vector<TokenId>();
  }
}

void SimulatedEngine::start(Step& step) {
  check_accounts(step);
  if (setup_.sits_out && step.is_round() && step.entries.size() > 1 && random_() % 2 == 0)
    step.entries.erase(step.entries.begin() + static_cast<int>(random_() % step.entries.size()));
  step.advance_states(layout_, step.is_round());
  memory_.apply(step.moves);
  for (const auto& [from, to] : step.moves.copies) ++(to.on_host ? spills : from.on_host ? loads : copies);
  for (const auto& [sequence, most_rows] : step.entries) {
    for (const SequencePages::Run& run : sequence->pages.groups)
      if (std::ranges::count(run.pages, nullptr) > 0) {
        ++scratch_chunks;
        EXPECT_EQ(sequence, step.entries.front().sequence) << "two chunks would write the same scratch pages";
      }
  }
}

// Does the device's part of a round. `running` is the previous round, if its tokens are still unread.
SimulatedEngine::Round SimulatedEngine::queue_round(Step step, const Round* running) {
  start(step);
  Round round{std::move(step)};
  for (const auto& [sequence, count] : round.step.entries) {
    // Accepting every row is the worst case for a recurrent state's log, so it is made common.
    Rows rows{sequence->computed, count, std::min(count, std::uniform_int_distribution(1, count * 3 / 2)(random_))};
    rows.good_end = rows.first;
    for (size_t index = 0; running != nullptr && index < running->rows.size(); ++index) {
      if (running->step.entries[index].sequence != sequence) continue;
      rows.first += running->rows[index].accepted;
      rows.good_end = running->rows[index].good_end;
    }
    // A grammar may refuse even the first token. A round that follows a refused token is wrong altogether.
    const bool refuses = setup_.refuses && random_() % 8 == 0;
    if (rows.good_end == rows.first)
      rows.good_end += refuses ? static_cast<int>(random_() % rows.accepted) : rows.accepted;
    std::vector<uint64_t>& hashes = hashes_.at(sequence->request().id);
    while (std::ssize(hashes) < rows.good_end) hashes.push_back(mix(hashes.back(), token_after(hashes.back())));
    forward(round.step, round.rows.size(), rows);
    round.rows.push_back(rows);
  }
  return round;
}

void SimulatedEngine::read_round(const Round& round) {
  for (size_t index = 0; index < round.rows.size(); ++index) {
    Sequence* sequence = round.step.entries[index].sequence;
    if (sequence == nullptr) continue;
    const Rows& rows = round.rows[index];
    const RequestId id = sequence->request().id;
    while (sequence->length() <= rows.good_end && !records_[id].finished) generate(*sequence);
    scheduler_.advance(*sequence, sequence->length() - 1 - rows.first);
    if (rows.good_end < rows.first + rows.accepted) discard_queued_rows(id);
    remove_if_finished(*sequence);
  }
}

void SimulatedEngine::discard_queued_rows(RequestId id) {
  if (!queued_) return;
  for (Step::Entry& entry : queued_->step.entries) {
    if (entry.sequence == nullptr || entry.sequence->request().id != id) continue;
    entry.sequence = nullptr;
    ++discarded_rounds;
  }
}

void SimulatedEngine::run_prefill(const Step& step) {
  EXPECT_LE(step.rows(), setup_.limits.max_chunk);
  EXPECT_LE(step.entries.size(), kMaxPackedPrompts);
  packed_steps += step.entries.size() > 1 ? 1 : 0;
  const Sequence& first = *step.entries.at(0).sequence;
  for (const auto& [sequence, rows] : step.entries) {
    if (sequence->length() > sequence->prompt_length()) {
      EXPECT_LT(sequence->computed + rows, sequence->length()) << "only a reply's first token comes from a prefill";
    }
    EXPECT_EQ(sequence->request().cache_salt, first.request().cache_salt);
    Record& record = records_[sequence->request().id];
    record.prefilled_rows += rows;
    for (const TokenId token : sequence->tokens_to_score(rows)) {
      const int predicting_row = sequence->request().first_scored + static_cast<int>(record.scored.size()) - 1;
      EXPECT_TRUE(predicting_row >= sequence->computed && predicting_row < sequence->computed + rows);
      record.scored.push_back(token);
    }
  }
  // Run the first chunk last. If its temporary pages wrongly overlap another chunk's pages, it then corrupts them.
  for (size_t index = step.entries.size(); index-- > 0;) {
    const auto [sequence, rows] = step.entries[index];
    forward(step, index, {sequence->computed, rows, rows, sequence->computed + rows});
  }
  for (const auto& [sequence, rows] : step.entries) {
    scheduler_.advance(*sequence, rows);
    if (sequence->computed == sequence->length()) generate(*sequence);
    remove_if_finished(*sequence);
  }
}

void SimulatedEngine::forward(const Step& step, size_t entry, Rows rows) {
  const Sequence& sequence = *step.entries[entry].sequence;
  const std::vector<uint64_t>& hashes = hashes_.at(sequence.request().id);
  const int end = rows.first + rows.count;
  tables_.upload(0, std::array{&sequence.pages});
  for (int layer = 0; layer < std::ssize(setup_.layers); ++layer) {
    const CachedLayer& shape = setup_.layers[layer];
    const auto content = [&](int at) { return at < rows.good_end ? hashes[at] + layer : kJunk; };
    if (shape.is_recurrent()) {
      ASSERT_TRUE(run_state(layout_.state_view(layer, memory_.blocks(), tables_.device()), shape.matrix_bytes,
                            step.advances.at(entry), rows.first, end, step.is_round(), content))
          << "request " << sequence.request().id << ", layer " << layer << ", position " << rows.first;
      continue;
    }
    const PagedCache cache = layout_.view(layer, memory_.blocks(), tables_.device());
    for (int at = rows.first; at < end; ++at) {
      const auto [key, value] = first_key_and_last_value(cache, shape.kv_heads, at);
      ASSERT_LT(reinterpret_cast<std::byte*>(value), memory_.blocks() + plan_.cache_bytes);
      *key = *value = content(at);
    }
    for (int at = shape.window == 0 ? 0 : std::max(0, rows.first - shape.window + 1); at < end; ++at) {
      const auto [key, value] = first_key_and_last_value(cache, shape.kv_heads, at);
      if (*key != content(at) || *value != content(at))
        FAIL() << "request " << sequence.request().id << ", layer " << layer << ", position " << at;
    }
  }
}

void SimulatedEngine::generate(Sequence& sequence) {
  Record& record = records_[sequence.request().id];
  std::vector<uint64_t>& hashes = hashes_.at(sequence.request().id);
  record.cached_tokens = sequence.cached_tokens;
  record.tokens.push_back(token_after(hashes[sequence.length() - 1]));
  if (std::ssize(hashes) == sequence.length()) hashes.push_back(mix(hashes.back(), record.tokens.back()));
  record.finished = sequence.append(record.tokens.back()) != Finish::kNotYet;
}

void SimulatedEngine::remove_if_finished(const Sequence& sequence) {
  const RequestId id = sequence.request().id;
  const Record& record = records_[id];
  if (!record.finished) return;
  const int first = sequence.request().prompt_logprobs ? sequence.request().first_scored : sequence.prompt_length();
  EXPECT_TRUE(std::ranges::equal(record.scored,
                                 record.tokens | std::views::take(sequence.prompt_length()) | std::views::drop(first)));
  cancel(id);
}

void SimulatedEngine::check_accounts(const Step& step) const {
  const BlockPool& pool = scheduler_.pool();
  EXPECT_EQ(scheduler_.running() + scheduler_.waiting(), open());
  EXPECT_LE(scheduler_.running(), setup_.limits.max_running);
  EXPECT_LE(pool.used_host_blocks(), setup_.host_blocks);
  if (std::ssize(step.entries) != scheduler_.running() || scheduler_.is_loading()) return;
  std::set<int32_t> used;
  for (const auto& [sequence, most_rows] : step.entries) {
    for (const SequencePages::Run& run : sequence->pages.groups) {
      for (const PageRef& page : run.pages) {
        if (page) used.insert(page->place.block);
      }
    }
    for (const PageRef& page : sequence->pages.state.pages) {
      EXPECT_EQ(page.use_count(), 1) << "a state that is overwritten must not be shared";
      used.insert(page->place.block);
    }
  }
  EXPECT_EQ(std::ssize(used) + pool.available_blocks(), pool.total_blocks());
}

}  // namespace ampflash
