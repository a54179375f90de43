#include "autotune/calibration.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace ampflash {
namespace {

constexpr int kShortReply = 96;
// The longest reply to a long prompt, in tokens. To run a reply again without a new prefill, sliding-window layers keep
// the prompt's last window as well as the whole reply. Their page tables hold only a window plus the tokens of the
// largest forward pass, and that pass has at least kMaxLogitRows tokens.
constexpr int kLongReply = kMaxLogitRows;
// Stop tokens are ignored until a reply has this many tokens. The per-token int8 matmul runs only on more than
// kMaxShortRows rows, so a shorter text might not test its accuracy.
constexpr int kShortestReply = kMaxShortRows + 1;
constexpr int kChunk = 512;
constexpr PassMode kReference{.for_rounds = true};

// The most tokens of one sequence in a pass that uses decoding's kernels. A recurrent layer keeps its latest tokens in
// a log of fixed size, which must hold two such passes, plus kDeltaHistory earlier tokens for the convolution.
int round_rows(const CacheLayout& layout) {
  return layout.has_state() ? std::min(kMaxTreeRows, (layout.state().log_tokens - kDeltaHistory) / 2) : kMaxTreeRows;
}

}  // namespace

Calibration::Calibration(Stepper& stepper)
    : stepper_(stepper),
      planned_(stepper.planned()),
      cache_(planned_.layout, planned_.memory),
      chunk_(std::min(kChunk, planned_.limits.max_chunk)) {}

std::optional<Divergence> Calibration::divergence(Context context, const PassMode& mode) {
  return replay(context, mode, mode.for_rounds);
}

std::optional<Divergence> Calibration::control(Context context, bool for_rounds) {
  return replay(context, {}, for_rounds);
}

std::optional<Divergence> Calibration::embedding_divergence() {
  return replay(Context::kShort, {.reads_stored_embeddings = true}, false);
}

// The unquantized LM head is slow to read, so it gets a single pass. That pass takes at most kMaxLogitRows hidden
// states, chosen at even intervals from the replies.
std::optional<double> Calibration::head_divergence() {
  std::vector<Bf16> all;
  for (const Text& text : texts(Context::kShort)) std::ranges::copy(text.hidden_states, std::back_inserter(all));
  if (all.empty()) return std::nullopt;
  const size_t width = planned_.spec.target.decoder.hidden_size;
  const size_t rows = std::min<size_t>(kMaxLogitRows, all.size() / width);
  std::vector<Bf16> chosen;
  for (size_t row = 0; row < rows; ++row)
    std::copy_n(&all[row * (all.size() / width) / rows * width], width, std::back_inserter(chosen));

  std::vector<Distribution> stored;
  const OnRow keep = [&](const ScoredRow& row) { stored.emplace_back(row.logits, row.log_total); };
  stepper_.on_each_runner([&](ModelRunner& runner) { score_head(runner, chosen, true, keep); });
  double sum = 0;
  size_t index = 0;
  const OnRow compare = [&](const ScoredRow& row) { sum += stored[index++].divergence_of(row.logits, row.log_total); };
  stepper_.on_each_runner([&](ModelRunner& runner) { score_head(runner, chosen, false, compare); });
  return sum / static_cast<double>(rows);
}

// Returns the calibration prompts with their replies, which the first call generates. Returns none if the longest
// prompt and its reply would exceed max_model_len or the KV cache.
std::deque<Calibration::Text>& Calibration::texts(Context context) {
  const AutotuneSpec& spec = planned_.spec.autotune;
  const bool is_long = context == Context::kLong;
  std::deque<Text>& all = is_long ? long_texts_ : short_texts_;
  const std::span<const std::vector<TokenId>> prompts = is_long ? spec.long_prompts : spec.prompts;
  if (!all.empty() || prompts.empty()) return all;
  const int reply_tokens = is_long ? kLongReply : kShortReply;
  const int length = static_cast<int>(std::ranges::max(prompts, {}, std::ranges::size).size()) + reply_tokens;
  if (length > planned_.memory.max_model_len) return all;
  const auto at_once = static_cast<int>(
      std::min<int64_t>(planned_.limits.max_running,
                        planned_.memory.blocks / planned_.layout.peak_blocks(length, std::max(chunk_, reply_tokens))));
  if (at_once == 0) return all;

  // Decoding is batch-invariant, so generating several replies at once does not change them.
  std::vector<Text*> batch;
  for (const std::vector<TokenId>& prompt : prompts) {
    Request request{.prompt = prompt, .max_tokens = reply_tokens, .seed = all.size()};
    check_request(request, planned_.spec.target.vocab_size, planned_.memory.max_model_len);
    all.push_back({{std::move(request), planned_.spec.target.vocab_size, planned_.memory.max_model_len}});
    batch.push_back(&all.back());
    if (std::ssize(batch) == at_once || all.size() == prompts.size())
      write_replies(std::exchange(batch, {}), reply_tokens);
  }
  return all;
}

void Calibration::write_replies(std::vector<Text*> batch, int reply_tokens) {
  clear_cache();
  for (Text* text : batch) cache_prompt(*text);
  for (int count = 1; count <= reply_tokens && !batch.empty(); ++count) {
    std::vector<Step::Entry> entries(batch.size());
    std::ranges::transform(batch, entries.begin(), [](Text* text) { return Step::Entry{&text->sequence, 1}; });
    std::vector<TokenId> sampled;
    run(std::move(entries), kReference, 0, [&](const ScoredRow& row) {
      Text& text = *batch[sampled.size()];
      text.reference.emplace_back(row.logits, row.log_total);
      std::ranges::copy(row.hidden_state, std::back_inserter(text.hidden_states));
      sampled.push_back(row.sampled);
    });
    for (size_t index = 0; index < batch.size(); ++index) batch[index]->sequence.append(sampled[index]);
    std::erase_if(batch, [&](const Text* text) {
      return count >= kShortestReply &&
             std::ranges::count(planned_.spec.autotune.stop_tokens, text->sequence.tokens().back()) > 0;
    });
  }
}

// Prefills the prompt in bf16, unless it is still cached. The chunks are shorter than those of `replay`, so that the
// two round differently. Otherwise control(), which compares them, would understate bf16's rounding noise.
void Calibration::cache_prompt(Text& text) {
  Sequence& sequence = text.sequence;
  if (!text.prompt_is_cached) {
    sequence.pages = cache_.resume({});
    sequence.computed = 0;
    feed(text, text.first_scored(), ceil_div(3 * chunk_, 4), {}, {});
    cache_.slide(sequence.pages, sequence.computed);
    text.prompt_is_cached = true;
  }
  sequence.computed = text.first_scored();
}

void Calibration::clear_cache() {
  for (std::deque<Text>* all : {&short_texts_, &long_texts_}) {
    for (Text& text : *all) {
      cache_.release(text.sequence.pages);
      text.prompt_is_cached = false;
    }
  }
}

std::optional<Divergence> Calibration::replay(Context context, const PassMode& mode, bool keeps_prompt) {
  double sum = 0;
  double squares = 0;
  double rows = 0;
  for (Text& text : texts(context)) {
    // Running the reply has advanced any recurrent state past the prompt's end, and that cannot be undone. So a model
    // with recurrent layers always prefills the prompt again.
    if (!keeps_prompt || !text.prompt_is_cached || planned_.layout.has_state()) clear_cache();
    if (keeps_prompt) {
      cache_prompt(text);
    } else {
      text.sequence.pages = cache_.resume({});
      text.sequence.computed = 0;
    }
    size_t index = 0;
    feed(text, text.sequence.length() - 1, mode.for_rounds ? round_rows(planned_.layout) : chunk_, mode,
         [&](const ScoredRow& row) {
           const double value = text.reference[index++].divergence_of(row.logits, row.log_total);
           sum += value;
           squares += value * value;
           ++rows;
         });
  }
  if (rows == 0) return std::nullopt;
  return Divergence{sum / rows, std::sqrt(std::max(squares - sum * sum / rows, 0.0)) / rows};
}

// Runs the text's uncomputed positions before `end` through the model, `chunk` at a time. Calls `take` for each row
// that predicts a token of the reply.
void Calibration::feed(Text& text, int end, int chunk, const PassMode& mode, const OnRow& take) {
  Sequence& sequence = text.sequence;
  while (sequence.computed < end) {
    if (!text.prompt_is_cached) cache_.slide(sequence.pages, sequence.computed);
    run({{&sequence, std::min(chunk, end - sequence.computed)}}, mode,
        std::max(0, text.first_scored() - sequence.computed), take);
  }
}

void Calibration::run(std::vector<Step::Entry> entries, const PassMode& mode, int first_row, const OnRow& take) {
  for (const auto& [sequence, rows] : entries) cache_.grow(sequence->pages, sequence->computed + rows);
  Step step{Step::Kind::kPrefill, std::move(entries), cache_.take_moves()};
  step.advance_states(planned_.layout, mode.for_rounds);
  stepper_.on_each_runner([&](ModelRunner& runner) { score_rows(runner, step, mode, first_row, take); });
  for (const auto& [sequence, rows] : step.entries) sequence->computed += rows;
}

}  // namespace ampflash
