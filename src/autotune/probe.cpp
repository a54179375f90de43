#include "autotune/probe.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/errors.h"

namespace ampflash {
namespace {

constexpr int kProbeTokens = 64;
// The first candidate for the drafter's embedding scale is kept unless another's acceptance length is more than this
// many times as high. The trial lasts only a few dozen rounds, so a smaller lead could be chance.
constexpr double kClearLead = 1.1;

void set_scale(Stepper& stepper, float scale) {
  stepper.on_each_runner([&](ModelRunner& runner) { runner.set_draft_embedding_scale(scale); });
}

// Generates replies to all the prompts as one batch, and returns the mean number of tokens that a round gave a reply.
// Stops early once the result can no longer exceed `to_beat`.
double acceptance_length(Stepper& stepper, const DFlashSpec& spec, float scale, double to_beat) {
  set_scale(stepper, scale);
  std::vector<int> tokens_left;  // by request id
  for (const std::vector<TokenId>& prompt : spec.probe_prompts) {
    if (std::ssize(prompt) >= stepper.plan().max_model_len) continue;
    // The salt keeps trials of other scales, and later requests, from reusing this prompt's KV cache.
    const Request request{.id = static_cast<RequestId>(tokens_left.size()),
                          .prompt = prompt,
                          .max_tokens = kProbeTokens,
                          .stop_tokens = spec.probe_stop_tokens,
                          .judges_drafter = true,
                          .cache_salt = "embedding scale " + std::to_string(scale)};
    check_request(request, stepper.spec().target.vocab_size, stepper.plan().max_model_len);
    stepper.add(request);
    tokens_left.push_back(kProbeTokens);
  }
  int rounds = 0;
  int accepted = 0;
  const auto length_with = [&](int drafts) { return 1 + static_cast<double>(drafts) / std::max(1, rounds); };
  while (!stepper.idle()) {
    for (const Event& event : stepper.step()) {
      if (event.internal) throw Error(event.error);
      rounds += event.drafted > 0 ? 1 : 0;
      accepted += event.accepted;
      int& left = tokens_left[event.request_id];
      left = event.finish == Finish::kNotYet ? left - static_cast<int>(event.tokens.size()) : 0;
    }
    if (length_with(accepted + std::reduce(tokens_left.begin(), tokens_left.end())) > to_beat) continue;
    for (RequestId id = 0; std::cmp_less(id, tokens_left.size()); ++id) stepper.cancel(id);
  }
  return length_with(accepted);
}

}  // namespace

std::vector<Probe> probe_embedding_scale(Stepper& stepper) {
  const auto* spec = std::get_if<DFlashSpec>(&stepper.spec().drafter);
  if (spec == nullptr || spec->embedding_scales.size() < 2 || spec->probe_prompts.empty()) return {};
  std::vector<Probe> probes;
  double to_beat = 0;
  for (const float scale : spec->embedding_scales) {
    const double length = acceptance_length(stepper, *spec, scale, to_beat);
    probes.push_back({scale, length});
    if (length <= to_beat) continue;
    to_beat = probes.size() == 1 ? kClearLead * length : length;
    std::swap(probes.front(), probes.back());
  }
  set_scale(stepper, probes.front().embedding_scale);
  stepper.reset_stats();
  return probes;
}

}  // namespace ampflash
