#include "scheduler/token_rules.h"

#include <algorithm>
#include <bit>
#include <map>

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr float kLowestTemperature = 1e-5F;  // as in vLLM, a lower temperature means greedy sampling

bool is_empty(std::span<const uint32_t> mask) {
  return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
}

bool is_full(std::span<const uint32_t> mask) {
  return std::ranges::all_of(mask, [](uint32_t word) { return word == ~0U; });
}

void forbid(std::span<uint32_t> mask, const std::vector<TokenId>& tokens) {
  for (const TokenId token : tokens) set_allowed(mask.data(), token, false);
}

// The tokens that have a penalty or a bias before the reply starts, sorted by id.
std::vector<SeenToken> seen_at_first(const Request& request, int vocab_size) {
  const bool counts_prompt = request.repetition_penalty != 1;
  if (!counts_prompt && request.logit_bias.empty()) return {};
  std::vector<uint32_t> in_prompt(mask_words(vocab_size));
  if (counts_prompt) {
    for (const TokenId token : request.prompt) set_allowed(in_prompt.data(), token, true);
  }
  const std::map<TokenId, float> biases(request.logit_bias.begin(), request.logit_bias.end());
  auto next_bias = biases.begin();
  std::vector<SeenToken> seen;
  for (TokenId token = 0; token < vocab_size; ++token) {
    const bool is_biased = next_bias != biases.end() && next_bias->first == token;
    const bool is_in_prompt = is_allowed(in_prompt.data(), token);
    if (is_biased || is_in_prompt) seen.push_back({token, 0, is_in_prompt, is_biased ? (next_bias++)->second : 0});
  }
  return seen;
}

}  // namespace

template <typename Work>
void TokenRules::use_grammar(const Work& work) {
  try {
    work();
  } catch (const InvalidRequest& error) {
    failure_ = error.what();
  }
}

TokenRules::TokenRules(const Request& request, int vocab_size, int max_model_len)
    : settings_{.temperature = request.temperature < kLowestTemperature ? 0 : request.temperature,
                .top_k = request.top_k,
                .top_p = request.top_p,
                .min_p = request.min_p,
                .seed = request.seed,
                .top_count = request.top_logprobs,
                .penalties = {request.presence_penalty, request.frequency_penalty, request.repetition_penalty}},
      next_position_(static_cast<int>(request.prompt.size())),
      first_stop_position_(next_position_ + std::min(request.min_tokens, max_model_len)),
      mask_words_(mask_words(vocab_size)),
      stop_tokens_(request.stop_tokens),
      seen_(seen_at_first(request, vocab_size)),
      grammar_(request.grammar) {
  if (request.allowed_tokens) {
    allowed_.resize(mask_words_);
    for (const TokenId token : *request.allowed_tokens) set_allowed(allowed_.data(), token, true);
  }
}

void TokenRules::describe(RoundInput& input, RuleLists& lists) const {
  input.settings = settings_;
  input.settings.position = next_position_;
  input.settings.penalties.first = static_cast<int>(lists.seen.size());
  input.settings.penalties.count = static_cast<int>(seen_.size());
  lists.seen.insert(lists.seen.end(), seen_.begin(), seen_.end());
  if (masks_every_row()) {
    input.settings.mask = kMaskOfRow;
    return;
  }
  const auto add_mask_without_stops = [&] {
    const int mask = add_mask(allowed_, lists);
    forbid(std::span(lists.masks).last(mask_words_), stop_tokens_);
    return mask;
  };
  // After the grammar refuses a token, the next round samples that token's position again, under `next_mask_`. If
  // `input.behind`, that next round is already running, and the round described here is the one after it.
  const bool retries = has_refused() && !input.behind;
  const int rows_without_stops = stop_tokens_.empty() ? 0 : first_stop_position_ - next_position_;
  if (retries && rows_without_stops > 1) {
    // Three masks would be needed: for the resampled position, for later positions before min_tokens (without stop
    // tokens), and for the positions after that. A round has only two for each sequence, so shorten the draft until the
    // third is not needed.
    input.settings.mask = add_mask_without_stops();
    input.max_drafts = std::min(input.max_drafts, rows_without_stops - 1);
  } else if (!allowed_.empty()) {
    input.settings.mask = add_mask(allowed_, lists);
  }
  if (retries) {
    input.early_mask = add_mask(next_mask_, lists);
    input.early_end = next_position_ + 1;
  } else if (rows_without_stops > 0) {
    input.early_mask = add_mask_without_stops();
    input.early_end = first_stop_position_;
  }
}

void TokenRules::describe_first(RoundInput& input, RuleLists& lists) {
  if (grammar_ != nullptr) use_grammar([&] { mask_next_token(); });
  describe(input, lists);
  if (masks_every_row()) input.settings.mask = add_mask(next_mask_, lists);
}

void TokenRules::write_masks(const DraftTree& tree, RuleLists& lists, Deadline deadline) {
  covered_rows_ = 0;
  use_grammar([&] { write_masks_from(0, tree, lists.masks, deadline); });
}

// Writes the mask of draft tree node `row`, then those of its descendants. Subtrees that the grammar forbids are
// skipped.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than kMaxDepth
void TokenRules::write_masks_from(int row, const DraftTree& tree, std::span<uint32_t> masks, Deadline deadline) {
  const std::span<uint32_t> mask = masks.subspan(size_t{1} * (tree.first_row + row) * mask_words_, mask_words_);
  grammar_->write_mask(mask);
  narrow(mask, next_position_ + std::popcount(tree.ancestors[row]) - 1);
  covered_rows_ |= 1U << row;
  for (int child = row + 1; child < std::ssize(tree.tokens); ++child) {
    const TokenId token = tree.tokens[child];
    if (tree.ancestors[child] != (tree.ancestors[row] | 1U << child) || !is_allowed(mask.data(), token) ||
        is_stop(token)) {
      continue;
    }
    if (std::chrono::steady_clock::now() >= deadline) return;
    grammar_->advance(token);
    write_masks_from(child, tree, masks, deadline);
    grammar_->retreat();
  }
}

void TokenRules::narrow(std::span<uint32_t> mask, int position) const {
  if (!allowed_.empty()) std::ranges::transform(allowed_, mask, mask.begin(), std::bit_and{});
  if (is_empty(mask)) throw InvalidRequest("the output format and allowed_token_ids leave no token to choose");
  if (position >= first_stop_position_) return;
  // Before min_tokens, forbid the stop tokens, unless the grammar allows nothing else.
  Mask going_on(mask.begin(), mask.end());
  forbid(going_on, stop_tokens_);
  if (!is_empty(going_on)) std::ranges::copy(going_on, mask.begin());
}

bool TokenRules::admits(TokenId token) {
  const bool was_masked = masks_every_row() || has_refused();
  if (grammar_ == nullptr || was_masked || failure_ || is_stop(token)) return !failure_;
  use_grammar([&] {
    if (!grammar_->allows(token)) mask_next_token();
  });
  return !failure_ && !has_refused();
}

void TokenRules::mask_next_token() {
  Mask mask(mask_words_);
  grammar_->write_mask(mask);
  // Drop a mask that allows every token, so that the output matches an unconstrained request's bit for bit. Having any
  // mask makes the LM head compute all logits at full precision, not just the highest ones (kernels/refinement.h).
  if (!masks_every_row() && is_full(mask)) return;
  narrow(mask, next_position_);
  next_mask_ = std::move(mask);
}

void TokenRules::note(TokenId token) {
  ++next_position_;
  next_mask_.clear();
  const Penalties& penalties = settings_.penalties;
  if (penalties.presence != 0 || penalties.frequency != 0 || penalties.repetition != 1) ++seen(token).in_reply;
  if (grammar_ != nullptr && !failure_) use_grammar([&] { grammar_->advance(token); });
}

bool TokenRules::is_stop(TokenId token) const { return std::ranges::count(stop_tokens_, token) > 0; }

// Appends `mask` to `lists.masks`, and returns its index there. A `mask` of size 0 stands for allowing all tokens.
int TokenRules::add_mask(const Mask& mask, RuleLists& lists) const {
  lists.masks.resize(lists.masks.size() + mask_words_, ~0U);
  std::ranges::copy(mask, lists.masks.end() - mask_words_);
  return static_cast<int>(lists.masks.size() / mask_words_) - 1;
}

SeenToken& TokenRules::seen(TokenId token) {
  const auto place = std::ranges::lower_bound(seen_, token, {}, &SeenToken::token);
  return place != seen_.end() && place->token == token ? *place : *seen_.insert(place, {token});
}

}  // namespace ampflash
