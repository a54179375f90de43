#include "simulated_engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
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

}  // namespace

SimulatedEngine::SimulatedEngine(SimulatedSetup setup)
    : setup_(std::move(setup)),
      random_(setup_.seed),
      layout_(setup_.layers, setup_.max_length + setup_.limits.lookahead,
              std::max(setup_.limits.max_chunk, 2 * setup_.limits.lookahead)),
      plan_(plan_for(setup_, layout_)),
      backend_(make_cpu_backend(1)),
      memory_(*backend_, plan_),
      table_memory_(backend_->allocate(round_up<size_t>(layout_.table_size() * sizeof(int32_t), 256))),
      tables_(*backend_, table_memory_, layout_, 1),
      scheduler_(layout_, plan_, setup_.limits) {
  std::memset(memory_.blocks(), 0, plan_.cache_bytes);
}

RequestId SimulatedEngine::submit(Request request) {
  const RequestId id = request.id = std::ssize(records_);
  records_.push_back({request.prompt});
  uint64_t hash = std::hash<std::string>{}(request.cache_salt);
  for (const TokenId token : request.prompt) hashes_[id].push_back(hash = mix(hash, token));
  scheduler_.add({std::move(request), kVocabSize, setup_.max_length});
  return id;
}

void SimulatedEngine::cancel(RequestId id) {
  scheduler_.remove(id);
  hashes_.erase(id);
}

Step SimulatedEngine::step() {
  Step step = scheduler_.next().value_or(Step{});
  EXPECT_EQ(step.entries.empty(), open() == 0);
  check_accounts(step);
  count(step);
  memory_.apply(step.moves);
  step.is_round() ? run_round(step) : run_prefill(step);
  return step;
}

void SimulatedEngine::finish_all() {
  for (int steps = 0; open() > 0 && !::testing::Test::HasFailure(); ++steps) {
    ASSERT_LT(steps, 100'000) << "no progress";
    step();
  }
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

void SimulatedEngine::count(const Step& step) {
  for (const auto& [from, to] : step.moves.copies) ++(to.on_host ? spills : from.on_host ? loads : copies);
  for (const auto& [sequence, most_rows] : step.entries) {
    for (const SequencePages::Run& run : sequence->pages.groups)
      if (std::ranges::count(run.pages, nullptr) > 0) {
        ++scratch_chunks;
        EXPECT_EQ(sequence, step.entries.front().sequence) << "two chunks would write the same scratch pages";
      }
  }
}

// Simulates a decoding round. It also writes junk to every KV position that rejected drafts could touch, including
// those of a next round that is queued early.
void SimulatedEngine::run_round(const Step& step) {
  const int rows = setup_.limits.lookahead;
  const std::optional<Step> next = !step.entries.empty() && random_() % 2 == 0 ? scheduler_.extend(step) : std::nullopt;
  if (next) memory_.apply(next->moves);
  const bool extended = next.has_value();
  extended_rounds += extended ? 1 : 0;
  std::vector<int> accepted;
  for (const auto& [sequence, most_rows] : step.entries) {
    // A grammar may refuse even the first token.
    accepted.push_back(std::uniform_int_distribution(setup_.refuses ? 0 : 1, rows)(random_));
    std::vector<uint64_t>& hashes = hashes_.at(sequence->request().id);
    while (std::ssize(hashes) < sequence->computed + accepted.back())
      hashes.push_back(mix(hashes.back(), token_after(hashes.back())));
    forward(*sequence, accepted.back(), extended ? 2 * rows : rows);
  }
  for (size_t index = 0; index < accepted.size(); ++index) commit(*step.entries[index].sequence, accepted[index]);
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
  for (const auto& [sequence, rows] : step.entries | std::views::reverse) forward(*sequence, rows, rows);
  for (const auto& [sequence, rows] : step.entries) commit(*sequence, rows);
}

void SimulatedEngine::forward(const Sequence& sequence, int good_rows, int rows) {
  const std::vector<uint64_t>& hashes = hashes_.at(sequence.request().id);
  tables_.upload(0, std::array{&sequence.pages});
  for (int layer = 0; layer < std::ssize(setup_.layers); ++layer) {
    const CachedLayer& shape = setup_.layers[layer];
    const PagedCache cache = layout_.view(layer, memory_.blocks(), tables_.device());
    const auto content = [&](int at) { return at < sequence.computed + good_rows ? hashes[at] + layer : kJunk; };
    for (int at = sequence.computed; at < sequence.computed + rows; ++at) {
      const auto [key, value] = first_key_and_last_value(cache, shape.kv_heads, at);
      ASSERT_LT(reinterpret_cast<std::byte*>(value), memory_.blocks() + plan_.cache_bytes);
      *key = *value = content(at);
    }
    const int first = shape.window == 0 ? 0 : std::max(0, sequence.computed - shape.window + 1);
    for (int at = first; at < sequence.computed + rows; ++at) {
      const auto [key, value] = first_key_and_last_value(cache, shape.kv_heads, at);
      if (*key != content(at) || *value != content(at))
        FAIL() << "request " << sequence.request().id << ", layer " << layer << ", position " << at;
    }
  }
}

void SimulatedEngine::commit(Sequence& sequence, int rows) {
  const RequestId id = sequence.request().id;
  Record& record = records_[id];
  std::vector<uint64_t>& hashes = hashes_.at(id);
  record.cached_tokens = sequence.cached_tokens;
  scheduler_.advance(sequence, rows);
  while (sequence.length() <= sequence.computed && !record.finished) {
    record.tokens.push_back(token_after(hashes[sequence.length() - 1]));
    if (std::ssize(hashes) == sequence.length()) hashes.push_back(mix(hashes.back(), record.tokens.back()));
    record.finished = sequence.append(record.tokens.back()) != Finish::kNotYet;
  }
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
  if (std::ssize(step.entries) != scheduler_.running()) return;
  std::set<int32_t> used;
  for (const auto& [sequence, most_rows] : step.entries) {
    for (const SequencePages::Run& run : sequence->pages.groups) {
      for (const PageRef& page : run.pages) {
        if (page) used.insert(page->place.block);
      }
    }
  }
  EXPECT_EQ(std::ssize(used) + pool.available_blocks(), pool.total_blocks());
}

}  // namespace ampflash
