#include "engine/token_rules.h"

#include <algorithm>
#include <bit>
#include <set>

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr float kLowestTemperature = 1e-5F;  // as in vLLM, anything lower is greedy

bool is_empty(std::span<const uint32_t> mask) {
  return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
}

void forbid(std::span<uint32_t> mask, const std::vector<TokenId>& tokens) {
  for (const TokenId token : tokens) set_allowed(mask.data(), token, false);
}

}  // namespace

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
      grammar_(request.grammar) {
  if (request.allowed_tokens) {
    allowed_.resize(mask_words_);
    for (const TokenId token : *request.allowed_tokens) set_allowed(allowed_.data(), token, true);
  }
  if (request.repetition_penalty != 1) {
    for (const TokenId token : std::set(request.prompt.begin(), request.prompt.end())) seen(token).in_prompt = true;
  }
  auto biases = request.logit_bias;
  std::ranges::sort(biases);  // so that a long list is appended, not inserted
  for (const auto& [token, bias] : biases) seen(token).bias = bias;
}

void TokenRules::describe(RoundInput& input, RuleLists& lists) const {
  input.settings = settings_;
  input.settings.position = next_position_;
  input.settings.penalties.first = static_cast<int>(lists.seen.size());
  input.settings.penalties.count = static_cast<int>(seen_.size());
  lists.seen.insert(lists.seen.end(), seen_.begin(), seen_.end());
  if (has_grammar()) {
    input.settings.mask = kMaskOfRow;
    return;
  }
  const auto add_mask = [&] {
    lists.masks.resize(lists.masks.size() + mask_words_, ~0U);
    std::ranges::copy(allowed_, lists.masks.end() - mask_words_);
    return static_cast<int>(lists.masks.size() / mask_words_) - 1;
  };
  if (!allowed_.empty()) input.settings.mask = add_mask();
  if (next_position_ < first_stop_position_ && !stop_tokens_.empty()) {
    input.early_mask = add_mask();
    input.early_end = first_stop_position_;
    forbid(std::span(lists.masks).last(mask_words_), stop_tokens_);
  }
}

void TokenRules::write_masks(const DraftTree& tree, RuleLists& lists) {
  try {
    write_masks_from(0, tree, lists.masks);
  } catch (const InvalidRequest& error) {
    failure_ = error.what();
  }
}

// Rows below a draft that the grammar forbids get no mask: the target cannot reach them.
// NOLINTNEXTLINE(misc-no-recursion): no deeper than kMaxDepth
void TokenRules::write_masks_from(int row, const DraftTree& tree, std::span<uint32_t> masks) {
  const std::span<uint32_t> mask = masks.subspan(size_t{1} * (tree.first_row + row) * mask_words_, mask_words_);
  grammar_->write_mask(mask);
  narrow(mask, next_position_ + std::popcount(tree.ancestors[row]) - 1);
  for (int child = row + 1; child < std::ssize(tree.tokens); ++child) {
    const TokenId token = tree.tokens[child];
    if (tree.ancestors[child] != (tree.ancestors[row] | 1U << child) || !is_allowed(mask.data(), token) ||
        std::ranges::count(stop_tokens_, token) > 0) {
      continue;
    }
    grammar_->advance(token);
    write_masks_from(child, tree, masks);
    grammar_->retreat();
  }
}

void TokenRules::narrow(std::span<uint32_t> mask, int position) const {
  if (!allowed_.empty()) std::ranges::transform(allowed_, mask, mask.begin(), std::bit_and{});
  if (is_empty(mask)) throw InvalidRequest("the output format and allowed_token_ids leave no token to choose");
  if (position >= first_stop_position_) return;
  // A grammar that is complete ends the reply, whatever min_tokens says.
  Mask going_on(mask.begin(), mask.end());
  forbid(going_on, stop_tokens_);
  if (!is_empty(going_on)) std::ranges::copy(going_on, mask.begin());
}

void TokenRules::note(TokenId token) {
  ++next_position_;
  const Penalties& penalties = settings_.penalties;
  if (penalties.presence != 0 || penalties.frequency != 0 || penalties.repetition != 1) ++seen(token).in_reply;
  if (!has_grammar() || failure_) return;
  try {
    grammar_->advance(token);
  } catch (const InvalidRequest& error) {
    failure_ = error.what();
  }
}

SeenToken& TokenRules::seen(TokenId token) {
  const auto place = std::ranges::lower_bound(seen_, token, {}, &SeenToken::token);
  return place != seen_.end() && place->token == token ? *place : *seen_.insert(place, {token});
}

}  // namespace ampflash
