// Sampling from a vocabulary that is split among ranks, without gathering its logits. Each rank shortlists the tokens
// of its shard that might be sampled (see Shortlist), and all ranks merge the same shortlists.
#pragma once

#include "kernels/sampling.h"

namespace ampflash {

// Samples a row's token from the ranks' lists of candidates, with the result that `sample` would give on all of the
// row's logits. Launch it with Backend::for_cells over a grid of rows x 1.
struct MergeShortlists {
  SampleArgs args;
  int shards = 0;  // at most 8

  AMPFLASH_HOST_DEVICE void operator()(int row, int /*column*/) const {
    if (args.shortlist(row, 0) == nullptr) return;
    add_totals(row);
    merge_top_logits(row);
    choose(row);
  }

 private:
  [[nodiscard]] AMPFLASH_HOST_DEVICE const Shortlist& list(int row, int shard) const {
    return args.shortlists[shard * args.rows + row];
  }

  // Merges one descending list from each shard: calls visit(shard, index) from the highest value down, until `visit`
  // returns false. Ties go to the lower shard, which has the lower token ids.
  template <typename Length, typename Value, typename Visit>
  AMPFLASH_HOST_DEVICE void merge(const Length& length, const Value& value, const Visit& visit) const {
    // Byte s counts the entries consumed from shard s. This is not an array, because the GPU cannot keep an array in
    // registers if it is indexed by a variable.
    uint64_t taken = 0;
    const auto next = [&](int shard) { return static_cast<int>(taken >> (8 * shard) & 0xff); };
    while (true) {
      int best = -1;
      float best_value = 0;
      for (int shard = 0; shard < shards; ++shard) {
        if (next(shard) == length(shard) || (best >= 0 && !(value(shard, next(shard)) > best_value))) continue;
        best = shard;
        best_value = value(shard, next(shard));
      }
      if (best < 0 || !visit(best, next(best))) return;
      taken += uint64_t{1} << (8 * best);
    }
  }

  // Walks the shards' top-k entries from the highest logit down, calling visit(logit, count) until it returns false.
  // `count` is 1, unless the entry stands for several tokens that tie at a shard's cutoff.
  template <typename Visit>
  AMPFLASH_HOST_DEVICE void descend(int row, const Visit& visit) const {
    merge([&](int shard) { return list(row, shard).count; },
          [&](int shard, int index) { return list(row, shard).entries[index].penalised; },
          [&](int shard, int index) {
            const Shortlist& of = list(row, shard);
            return visit(of.entries[index].penalised, static_cast<float>(index + 1 == of.count ? of.last_ties : 1));
          });
  }

  AMPFLASH_HOST_DEVICE void add_totals(int row) const {
    float highest = -INFINITY;
    for (int shard = 0; shard < shards; ++shard) highest = fmaxf(highest, list(row, shard).summary.log_total);
    float total = 0;
    for (int shard = 0; shard < shards; ++shard) total += expf(list(row, shard).summary.log_total - highest);
    args.out[row].log_total = highest + logf(total);
  }

  AMPFLASH_HOST_DEVICE void merge_top_logits(int row) const {
    const int wanted = args.settings[row].top_count;
    int place = 0;
    const auto length = [&](int shard) {
      const TokenRange tokens = args.shard_tokens(shard);
      return tokens.end - tokens.first < wanted ? tokens.end - tokens.first : wanted;
    };
    merge(
        length, [&](int shard, int index) { return list(row, shard).summary.top_logits[index]; },
        [&](int shard, int index) {
          args.out[row].top_ids[place] = list(row, shard).summary.top_ids[index];
          args.out[row].top_logits[place] = list(row, shard).summary.top_logits[index];
          return ++place < wanted;
        });
  }

  // Sums weight(logit) over the tokens, from the highest logit down. Returns the logit at which the sum reaches `goal`,
  // or -inf if it never does.
  template <typename Weight>
  [[nodiscard]] AMPFLASH_HOST_DEVICE float cut_at(int row, const Weight& weight, float goal) const {
    float cut = -INFINITY;
    descend(row, [&](float logit, float tokens) {
      goal -= tokens * weight(logit);
      if (goal <= 0) cut = logit;
      return goal > 0;
    });
    return cut;
  }

  // The lowest logit that min-p, top-k and top-p keep.
  [[nodiscard]] AMPFLASH_HOST_DEVICE float lowest_kept(int row, float highest) const {
    const SamplingRow& settings = args.settings[row];
    if (settings.temperature == 0) return highest;
    float floor = highest + settings.temperature * fmaxf(-kNoiseSpan, logf(settings.min_p));
    if (!settings.shortlists_top_k()) return floor;
    const auto one = [](float /*logit*/) { return 1.0F; };
    floor = fmaxf(floor, cut_at(row, one, static_cast<float>(settings.top_k)));
    if (settings.top_p >= 1) return floor;
    const auto mass = [&](float logit) { return expf((logit - highest) / settings.temperature); };
    float total = 0;
    descend(row, [&](float logit, float tokens) {
      if (logit >= floor) total += tokens * mass(logit);
      return logit >= floor;
    });
    return fmaxf(floor, cut_at(row, mass, settings.top_p * total));
  }

  AMPFLASH_HOST_DEVICE void choose(int row) const {
    const SamplingRow& settings = args.settings[row];
    float highest = -INFINITY;
    for (int shard = 0; shard < shards; ++shard) {
      const Shortlist& of = list(row, shard);
      if (of.count > 0) highest = fmaxf(highest, of.entries[settings.shortlists_top_k() ? 0 : of.count - 1].penalised);
    }
    const float floor = lowest_kept(row, highest);
    Shortlist::Entry best{0, -INFINITY, 0, 0};
    float best_score = -INFINITY;
    for (int shard = 0; shard < shards; ++shard) {
      const Shortlist& of = list(row, shard);
      for (int index = 0; index < of.count; ++index) {
        const Shortlist::Entry& entry = of.entries[index];
        if (entry.penalised < floor) continue;
        const float score = settings.temperature == 0
                                ? entry.penalised
                                : (entry.penalised - highest) / settings.temperature + entry.noise;
        if (score > best_score || (score == best_score && entry.token < best.token)) {
          best = entry;
          best_score = score;
        }
      }
    }
    args.out[row].token = best.token;
    args.out[row].logit = best.logit;
  }
};

}  // namespace ampflash
