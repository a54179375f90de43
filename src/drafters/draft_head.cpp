#include "drafters/draft_head.h"

#include <algorithm>
#include <numeric>

namespace ampflash {
namespace {

constexpr int kTracedLogits = 5;

std::vector<TokenId> or_same_ids(std::vector<TokenId> ids, int size) {
  if (!ids.empty()) return ids;
  ids.resize(size);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

}  // namespace

DraftHead::DraftHead(Loader& loader, const TokenTable& table, std::vector<TokenId> target_ids, const Settings& settings,
                     Arena& scratch)
    : table_(table),
      settings_(settings),
      target_ids_(or_same_ids(std::move(target_ids), table.size())),
      device_target_ids_(loader.array(target_ids_)),
      sampling_(loader.array(std::vector(kMaxLogitRows, SamplingRow{.top_count = settings.top_count}))),
      best_(scratch.take<Sampled>(size_t{kMaxLogitRows} * kMaxRanks)),
      step_(scratch.take<Sampled>(size_t{kMaxLogitRows} * kMaxRanks)) {}

Proposals DraftHead::proposals(int depth, int block_rows, int first_row) const {
  return {.best = best_,
          .depth = depth,
          .block_rows = block_rows,
          .first_row = first_row,
          .target_ids = device_target_ids_,
          .head_size = table_.size(),
          .shard_size = table_.shard_size()};
}

float* DraftHead::project(const Pass& pass) const {
  auto* logits = reinterpret_cast<float*>(pass.activations.wide);
  table_.project(pass, pass.activations.normed, pass.rows(), logits);
  return logits;
}

void DraftHead::extend_chains(const Pass& step, float* logits, ExtendChains chains) const {
  rank(step, logits, step_);
  chains.step = step_;
  step.backend().for_cells(step.rows(), 1, chains);
}

void DraftHead::rank(const Pass& pass, float* logits, Sampled* out) const {
  table_.sample_shards(pass, {.out = out,
                              .logits = logits,
                              .rows = pass.rows(),
                              .scale = settings_.logit_scale,
                              .cap = settings_.logit_cap,
                              .settings = sampling_});
}

std::vector<Draft> DraftHead::trace(Backend& backend, const Proposals& proposals, int sequence, int sequences) const {
  std::vector<Sampled> all(proposals.shards() * sequences * proposals.block_rows);
  backend.copy(all.data(), proposals.best, all.size() * sizeof(Sampled));
  backend.synchronize();
  std::vector<Draft> drafts(proposals.depth);
  for (int depth = 0; depth < proposals.depth; ++depth) {
    Draft& draft = drafts[depth];
    for (int shard = 0; shard < proposals.shards(); ++shard) {
      const Sampled& best = all[proposals.index(shard, sequence, sequences, depth)];
      const int first = shard * proposals.shard_size;
      for (int i = 0; i < std::min(kTracedLogits, proposals.head_size - first); ++i) {
        draft.top.emplace_back(target_ids_[first + best.top_ids[i]], best.top_logits[i]);
      }
    }
    std::ranges::stable_sort(draft.top, std::greater{}, &ScoredTokens::value_type::second);
    draft.top.resize(std::min<size_t>(kTracedLogits, draft.top.size()));
    draft.id = draft.top.front().first;
  }
  return drafts;
}

}  // namespace ampflash
