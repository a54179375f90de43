#include "autotune/probe.h"

#include <algorithm>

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

double acceptance_length(Stepper& stepper, const DFlashSpec& spec, float scale) {
  set_scale(stepper, scale);
  int rounds = 0;
  int accepted = 0;
  for (const std::vector<TokenId>& prompt : spec.probe_prompts) {
    if (std::ssize(prompt) >= stepper.plan().max_model_len) continue;
    // The salt keeps trials of other scales, and later requests, from reusing this prompt's KV cache.
    const Request request{.prompt = prompt,
                          .max_tokens = kProbeTokens,
                          .stop_tokens = spec.probe_stop_tokens,
                          .judges_drafter = true,
                          .cache_salt = "embedding scale " + std::to_string(scale)};
    check_request(request, stepper.spec().target.vocab_size, stepper.plan().max_model_len);
    stepper.add(request);
    while (!stepper.idle()) {
      for (const Event& event : stepper.step()) {
        if (event.internal) throw Error(event.error);
        rounds += event.drafted > 0 ? 1 : 0;
        accepted += event.accepted;
      }
    }
  }
  return 1 + static_cast<double>(accepted) / std::max(1, rounds);
}

}  // namespace

std::vector<Probe> probe_embedding_scale(Stepper& stepper) {
  const auto* spec = std::get_if<DFlashSpec>(&stepper.spec().drafter);
  if (spec == nullptr || spec->embedding_scales.size() < 2 || spec->probe_prompts.empty()) return {};
  std::vector<Probe> probes;
  probes.reserve(spec->embedding_scales.size());
  for (const float scale : spec->embedding_scales) probes.push_back({scale, acceptance_length(stepper, *spec, scale)});
  Probe& best = *std::ranges::max_element(probes, {}, &Probe::acceptance_length);
  if (best.acceptance_length > kClearLead * probes.front().acceptance_length) std::swap(probes.front(), best);
  set_scale(stepper, probes.front().embedding_scale);
  stepper.reset_stats();
  return probes;
}

}  // namespace ampflash
