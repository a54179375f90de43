#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/operations.h"

namespace ampflash::cpu {
namespace {

struct Candidate {
  float logit;
  TokenId token;
};

using Candidates = std::vector<Candidate>;

bool likelier(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

float highest_logit(const Candidates& candidates) {
  float highest = -INFINITY;
  for (const Candidate& candidate : candidates) highest = std::max(highest, candidate.logit);
  return highest;
}

void drop_below(Candidates& candidates, float floor) {
  std::erase_if(candidates, [floor](const Candidate& candidate) { return !(candidate.logit >= floor); });
}

double total_mass(const Candidates& candidates, float highest, float temperature) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += std::exp((candidate.logit - highest) / temperature);
  return total;
}

// Applies min-p and top-k. Also drops tokens so far below `highest` that no Gumbel noise could make them win.
void keep_likeliest(Candidates& candidates, const SamplingRow& settings, float highest) {
  drop_below(candidates, highest + settings.temperature * std::max(-kNoiseSpan, std::log(settings.min_p)));
  if (settings.top_k > 0 && settings.top_k < std::ssize(candidates)) {
    const auto kth = candidates.begin() + (settings.top_k - 1);
    std::ranges::nth_element(candidates, kth, likelier);
    drop_below(candidates, kth->logit);
  }
}

void filter(Candidates& candidates, const SamplingRow& settings, float highest) {
  keep_likeliest(candidates, settings, highest);
  if (settings.top_p >= 1) return;
  std::ranges::sort(candidates, likelier);
  double missing = settings.top_p * total_mass(candidates, highest, settings.temperature);
  const auto last = std::ranges::find_if(candidates, [&](const Candidate& candidate) {
    return (missing -= std::exp((candidate.logit - highest) / settings.temperature)) <= 0;
  });
  if (last != candidates.end()) drop_below(candidates, last->logit);
}

TokenId choose(Candidates candidates, const SamplingRow& settings) {
  if (settings.temperature > 0) {
    const float highest = highest_logit(candidates);
    filter(candidates, settings, highest);
    for (auto& [score, token] : candidates) {
      score = (score - highest) / settings.temperature + gumbel_noise(settings.seed, settings.position, token);
    }
  }
  return candidates.empty() ? 0 : std::ranges::min(candidates, likelier).token;
}

// For tensor parallelism: lists the tokens of this rank's vocabulary shard that might be sampled, so that the ranks can
// merge their lists. `candidates` are the shard's allowed tokens, with penalties applied.
void write_shortlist(Shortlist& list, Candidates candidates, const SampleArgs& args, int row) {
  const SamplingRow& settings = args.settings[row];
  const auto entry_of = [&](const Candidate& candidate) {
    return Shortlist::Entry{candidate.token, *args.logit(row, candidate.token), candidate.logit,
                            gumbel_noise(settings.seed, settings.position, candidate.token)};
  };
  list.count = 0;
  list.last_ties = 1;
  if (settings.temperature > 0) keep_likeliest(candidates, settings, highest_logit(candidates));
  if (!settings.shortlists_top_k()) {
    while (!candidates.empty() && list.count < (settings.shortlists_fallbacks() ? kShortlistTokens : 1)) {
      const Candidate winner = *std::ranges::find(candidates, choose(candidates, settings), &Candidate::token);
      list.entries[list.count++] = entry_of(winner);
      std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.logit <= winner.logit; });
    }
    return;
  }
  std::ranges::sort(candidates, likelier);
  for (const Candidate& candidate : candidates) {
    const Shortlist::Entry entry = entry_of(candidate);
    if (list.count < settings.top_k) {
      list.entries[list.count++] = entry;
      continue;
    }
    // Top-k has already been applied, so any further token has the same logit as the k-th. Of these tied tokens, keep
    // the one with the highest noise.
    ++list.last_ties;
    if (entry.noise > list.entries[list.count - 1].noise) list.entries[list.count - 1] = entry;
  }
}

void sample_row(const SampleArgs& args, int row) {
  const SamplingRow& settings = args.settings[row];
  Shortlist* shortlist = args.shortlist(row, args.shard);
  Sampled& out = shortlist != nullptr ? shortlist->summary : args.out[row];
  const auto [first, end] = args.tokens(row);
  Candidates candidates(end - first);
  for (TokenId token = first; token < end; ++token) {
    float& logit = *args.logit(row, token);
    logit = scale_and_cap(logit, args.scale, args.cap);
    candidates[token - first] = {logit, token};
  }
  const float highest = highest_logit(candidates);
  out.log_total = highest + static_cast<float>(std::log(total_mass(candidates, highest, 1)));
  // Drops NaNs, which would break sorting. `log_total` is already NaN if there were any.
  drop_below(candidates, -INFINITY);

  Candidates top(settings.top_count);
  std::ranges::partial_sort_copy(candidates, top, likelier);
  std::ranges::transform(top, out.top_ids.begin(), &Candidate::token);
  std::ranges::transform(top, out.top_logits.begin(), &Candidate::logit);

  if (settings.penalties.count > 0) {
    args.penalties(row).visit(0, 1, [&](TokenId token, const Adjustment& adjustment) {
      const auto found = std::ranges::lower_bound(candidates, token, {}, &Candidate::token);
      if (found != candidates.end() && found->token == token) found->logit = adjustment.apply(found->logit);
    });
  }
  if (settings.mask != kNoMask) {
    const uint32_t* mask = args.masks + int64_t{settings.mask} * mask_words(args.vocab_size);
    std::erase_if(candidates, [mask](const Candidate& c) { return !is_allowed(mask, c.token); });
  }
  if (shortlist != nullptr) {
    write_shortlist(*shortlist, std::move(candidates), args, row);
    return;
  }
  out.token = choose(std::move(candidates), settings);
  out.logit = *args.logit(row, out.token);
}

}  // namespace

void sample(const SampleArgs& args, ThreadPool& threads) {
  threads.for_each(args.rows, [&](int64_t row) { sample_row(args, static_cast<int>(row)); });
}

}  // namespace ampflash::cpu
