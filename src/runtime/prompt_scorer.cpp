#include "runtime/prompt_scorer.h"

#include <algorithm>

namespace ampflash {

PromptScorer::PromptScorer(Scratch& scratch, const TokenTable& head, const StepBuffers& buffers, int ranks)
    : head_(head),
      buffers_(buffers),
      tokens_(scratch.take<TokenId>(kMaxLogitRows)),
      ranks_(scratch.take<TokenRank>(size_t{kMaxLogitRows} * ranks)) {}

std::vector<std::vector<PromptScore>> PromptScorer::score(const Pass& pass, const Step& step) const {
  std::vector<std::vector<PromptScore>> scores(step.entries.size());
  std::vector<Row> rows;
  int chunk_start = 0;
  for (size_t index = 0; index < scores.size(); ++index) {
    const auto [sequence, count] = step.entries[index];
    int row = chunk_start + sequence->scored - 1 - sequence->computed;
    for (const TokenId token : sequence->tokens_to_score(count))
      rows.push_back({row++, token, sequence->request().prompt_logprobs.value_or(0), &scores[index]});
    chunk_start += count;
  }
  for (auto first = rows.begin(); first != rows.end();) {
    const auto end = std::ranges::lower_bound(rows, first->index + kMaxLogitRows, {}, &Row::index);
    score_slice(pass, {first, end});
    first = end;
  }
  return scores;
}

// Computes the prompt logprobs of `rows`. The LM head runs on every row of the pass from the first of `rows` to the
// last, including any in between that need no logprob.
void PromptScorer::score_slice(const Pass& pass, std::span<const Row> rows) const {
  Backend& backend = pass.backend();
  const int first = rows.front().index;
  const int count = rows.back().index + 1 - first;
  std::vector<TokenId> tokens(count);
  std::vector<SamplingRow> settings(count);
  for (const Row& row : rows) {
    tokens[row.index - first] = row.next_token;
    // With top_count = 0, the LM head may compute only the highest logits at full precision (kernels/refinement.h). A
    // prompt's token can have any logit, so ask for at least one top logprob.
    settings[row.index - first].top_count = std::max(1, row.top_count);
  }
  backend.copy(tokens_, tokens.data(), count * sizeof(TokenId));
  backend.copy(buffers_.rows.device()->sampling.data(), settings.data(), count * sizeof(SamplingRow));

  RankArgs args{ranks_, tokens_, head_.for_shard(pass, buffers_.sample_args(count))};
  head_.sample(pass, first, args.sampled, false);
  backend.for_cells(count, 1, PickLogits{args});
  pass.rank.collective->all_gather(ranks_, count * sizeof(TokenRank));
  backend.rank_tokens(args);
  pass.rank.collective->all_gather(ranks_, count * sizeof(TokenRank));

  const int shards = pass.rank.shard.count;
  std::vector<TokenRank> ranks(size_t{1} * shards * count);
  buffers_.download_choices(0, count);
  backend.copy(ranks.data(), ranks_, ranks.size() * sizeof(TokenRank));
  backend.synchronize();
  for (const Row& row : rows) {
    const int place = row.index - first;
    PromptScore& score = row.scores->emplace_back(PromptScore{buffers_.outputs.host(0)->choices[place]});
    score.sampled.token = row.next_token;
    score.sampled.logit = ranks[row.next_token / head_.shard_size() * count + place].logit;
    for (int shard = 0; shard < shards; ++shard) score.rank += ranks[shard * count + place].count;
  }
}

}  // namespace ampflash
