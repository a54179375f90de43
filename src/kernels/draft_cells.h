// Small operations for drafters that condition each draft token on the previous one. Each operation is a functor that
// Backend::for_cells calls for every pair of indices in a 2-D range.
#pragma once

#include <cfloat>

#include "kernels/round.h"

namespace ampflash {

// The target model's final hidden state at each position, kept for a drafter in pages like the KV cache's.
struct CachedStates {
  PagedTensor values;
  PageTable table;

  [[nodiscard]] AMPFLASH_HOST_DEVICE Bf16* at(int sequence, int position) const {
    return static_cast<Bf16*>(values.data) + CachedToken(table, sequence, position).offset(values, 0);
  }
};

// Copies a forward pass's hidden states into CachedStates. Each call copies dimension `dim` of one token, for which
// `index` is sequence * sequences.max_rows + the token's index among the sequence's new tokens.
struct StoreStates {
  CachedStates cache;
  const Bf16* states = nullptr;
  int64_t width = 0;
  Sequences sequences;
  const Acceptance* paths = nullptr;  // set after verifying draft trees, to store only the accepted rows

  AMPFLASH_HOST_DEVICE void operator()(int index, int dim) const {
    const int sequence = index / sequences.max_rows;
    const int position = index % sequences.max_rows;
    const SequenceExtent extent = sequence_extent(sequences, sequence);
    if (position >= (paths != nullptr ? paths[sequence].count : extent.rows)) return;
    const int row = paths != nullptr ? paths[sequence].rows[position] : position;
    cache.at(sequence, extent.prefix() + position)[dim] = states[(extent.first_row + row) * width + dim];
  }
};

// One entry in the beam of a drafter's beam search: a draft token and its parent. An entry's index in the beam is
// called its slot.
struct BeamNode {
  int link;       // the parent's slot and this token, packed by Proposals::link()
  bool on_ngram;  // this draft and its ancestors all match what prompt lookup proposes
};

// Gathers the input of Gemma's assistant (MTP) drafter for one step of beam search: for each beam entry (row), the
// hidden state that predicted its token. The first step takes the target model's state from `cache`, and later steps
// take the drafter's own from `parents`.
//
// The first step also prepares attention. This drafter reads the target's KV cache, and every row must attend as if it
// stood at the sequence's last cached position. But the attention kernel puts rows at consecutive positions. So the
// last cached token's keys and values are copied to the next beam_width - 1 positions, and a tree mask lets each row
// see only its own copy.
struct RecallStates {
  static constexpr int kMaxPlanes = 8;  // (keys, values, key scales, value scales) x (sliding, global layer)

  Bf16* out = nullptr;
  int64_t out_stride = 0;
  int dims = 0;
  int beam_width = 1;
  const Bf16* parents = nullptr;  // the previous step's hidden states; null in the first step
  const BeamNode* nodes = nullptr;
  CachedStates cache;
  RoundStart start;
  int32_t* lengths = nullptr;     // output: each sequence's KV length, including the copied keys and values
  uint32_t* ancestors = nullptr;  // output: each row's tree mask for attention
  std::array<CachePlane, kMaxPlanes> planes{};

  AMPFLASH_HOST_DEVICE void operator()(int row, int dim) const {
    const int sequence = row / beam_width;
    const int slot = row % beam_width;
    if (parents != nullptr) {
      const int parent = row - slot + Proposals::slot_of(std::max(nodes[row].link, 0));
      out[row * out_stride + dim] = parents[int64_t{parent} * dims + dim];
      return;
    }
    const int last = start.cached(sequence) - 1;
    out[row * out_stride + dim] = cache.at(sequence, last)[dim];
    if (dim == 0) ancestors[row] = 1U << slot;
    if (dim == 0 && slot == 0) lengths[sequence] = last + beam_width;
    if (slot == 0) return;
    for (const CachePlane& plane : planes) {
      if (plane.data != nullptr) plane.copy(sequence, last, last + slot, dim, dims);
    }
  }
};

// Adds `others`, which has one row for each sequence, to the logits of all `beam_width` rows of that sequence.
struct AddLogits {
  float* logits = nullptr;
  int64_t stride = 0;
  const float* others = nullptr;
  int64_t other_stride = 0;
  int beam_width = 1;

  AMPFLASH_HOST_DEVICE void operator()(int row, int token) const {
    logits[row * stride + token] += others[row / beam_width * other_stride + token];
  }
};

struct FillLogits {
  float* logits = nullptr;
  int64_t stride = 0;
  float value = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int token) const { logits[row * stride + token] = value; }
};

struct Contender {
  float score;
  int index;

  // A higher score wins, and the lower index breaks a tie. NaN counts as the lowest score, so that all contenders get
  // distinct ranks even then.
  [[nodiscard]] AMPFLASH_HOST_DEVICE bool outranks(const Contender& other) const {
    const float own = fmaxf(score, -FLT_MAX);
    const float rival = fmaxf(other.score, -FLT_MAX);
    return own > rival || (own == rival && index < other.index);
  }
};

AMPFLASH_HOST_DEVICE inline int place_among(const float* scores, int count, int index) {
  int place = 0;
  for (int other = 0; other < count; ++other)
    place += Contender{scores[other], other}.outranks({scores[index], index}) ? 1 : 0;
  return place;
}

// For a drafter whose vocabulary is divided into clusters of tokens: ranks each row's clusters by score. The best
// cluster gets place 0.
struct RankClusters {
  int32_t* places = nullptr;
  const float* scores = nullptr;
  int clusters = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int cluster) const {
    const int first = row * clusters;
    places[first + cluster] = place_among(scores + first, clusters, cluster);
  }
};

// Keeps tokens outside the row's `kept` best vocabulary clusters from being drafted, by lowering their logits.
struct DemoteTokens {
  // Subtracted from those logits. It is finite so that a vocabulary shard with no token in the best clusters still has
  // a finite log-sum-exp.
  static constexpr float kHandicap = 1000;

  float* logits = nullptr;
  int64_t stride = 0;
  const int32_t* cluster_of_token = nullptr;
  const int32_t* places = nullptr;  // [row][cluster]: the cluster's rank by score, 0 for the best
  int clusters = 0;
  int kept = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int token) const {
    if (places[row * clusters + cluster_of_token[token]] >= kept) logits[row * stride + token] -= kHandicap;
  }
};

// The entries of a beam, each with the log of its estimated probability of being accepted.
struct BeamNodes {
  BeamNode* nodes = nullptr;
  float* log_chances = nullptr;
};

// One step of a drafter's beam search, at draft position `depth`. Each beam entry is a row, and its children are the
// drafter's top tokens to follow it. The step takes two launches:
// - kWeigh saves the children in `proposals`, and estimates each one's probability of being accepted.
// - kChoose keeps each sequence's likeliest children as the next beam.
struct ExtendChains {
  enum class Stage : uint8_t { kWeigh, kChoose };

  Stage stage = Stage::kWeigh;
  TokenId* tokens = nullptr;  // output: each row's token for the drafter's next step
  BeamNodes rows;
  BeamNodes candidates;           // the contenders for the next beam; shape: [rows][children()]
  const Sampled* step = nullptr;  // the drafter's top tokens in this step, indexed by [vocabulary shard][row]
  Proposals proposals;
  RoundStart start;
  int depth = 0;

  [[nodiscard]] AMPFLASH_HOST_DEVICE int children() const { return proposals.shards() * kProposedTokens; }

  AMPFLASH_HOST_DEVICE void operator()(int row, int column) const {
    stage == Stage::kWeigh ? weigh(row, column) : choose(row, column);
  }

  AMPFLASH_HOST_DEVICE void weigh(int row, int child) const {
    const int sequence = row / proposals.width;
    const int slot = row % proposals.width;
    const int all_rows = start.sequences * proposals.width;
    // At depth 0 the beam has only one entry, the sequence's last token, so the other rows are marked as unused.
    const BeamNode node = depth > 0 ? rows.nodes[row] : BeamNode{slot == 0 ? 0 : Proposals::kNoLink, true};
    if (const int shard = child / kProposedTokens; child % kProposedTokens == 0) {
      Sampled& list = proposals.best[proposals.index(shard, sequence, start.sequences, depth * proposals.width + slot)];
      list = step[shard * all_rows + row];
      list.token = node.link;
    }

    const RoundInput& input = start.inputs[sequence];
    TokenId token = -1;  // stays -1 if the last vocabulary shard has too few tokens to supply this child
    float weight = 0;
    const float total = proposals.weigh(step + row, all_rows, input.settings, start.cached(sequence) + 1 + depth,
                                        [&](int index, TokenId its_token, float its_weight) {
                                          token = index == child ? its_token : token;
                                          weight = index == child ? its_weight : weight;
                                        });
    const int known = start.unread(sequence) + depth;
    const bool has_ngram = node.on_ngram && depth < start.ngram_left(sequence);
    const bool on_ngram = has_ngram && token == input.ngram.tokens[known];
    const float ngram_share = has_ngram ? ngram_chance(input.ngram.matched + known) : 0;
    const float probability = (1 - ngram_share) * fmaxf(weight / total, 0) + (on_ngram ? ngram_share : 0);
    const bool exists = node.link != Proposals::kNoLink && token >= 0;
    const int index = row * children() + child;
    candidates.nodes[index] = {exists ? Proposals::link(slot, token) : Proposals::kNoLink, on_ngram};
    candidates.log_chances[index] = exists ? (depth > 0 ? rows.log_chances[row] : 0) + logf(probability) : -INFINITY;
  }

  AMPFLASH_HOST_DEVICE void choose(int sequence, int candidate) const {
    const int count = proposals.width * children();
    const int first = sequence * count;
    const int slot = place_among(candidates.log_chances + first, count, candidate);
    if (slot >= proposals.width) return;
    const int row = sequence * proposals.width + slot;
    const BeamNode node = candidates.nodes[first + candidate];
    rows.nodes[row] = node;
    rows.log_chances[row] = candidates.log_chances[first + candidate];
    tokens[row] = Proposals::token_of(std::max(node.link, 0));
  }
};

// The DFlash2 drafter keeps `count` candidate tokens for each draft position, and chooses among them by scoring each
// against the previous token. A `level` is one draft position of one sequence: sequence * Proposals::depth + position.
struct CandidateTable {
  TokenId* tokens = nullptr;  // [level][candidate], like `logits`
  float* logits = nullptr;
  float* scores = nullptr;  // [level][candidate of the previous position][candidate]
  int count = 0;
};

// Merges the vocabulary shards' top tokens into the `count` best for each draft position (`level`). Each call finds the
// overall rank of one token, whose `index` is shard * count + its rank within that shard.
struct MergeCandidates {
  CandidateTable out;
  Proposals proposals;
  int sequences = 0;

  AMPFLASH_HOST_DEVICE void operator()(int level, int index) const {
    if (!exists(index)) return;
    const float logit = best_of(level, index).top_logits[index % out.count];
    int place = 0;
    for (int other = 0; other < proposals.shards() * out.count && exists(other); ++other) {
      place += Contender{best_of(level, other).top_logits[other % out.count], other}.outranks({logit, index}) ? 1 : 0;
    }
    if (place >= out.count) return;
    out.tokens[level * out.count + place] = first_token(index) + best_of(level, index).top_ids[index % out.count];
    out.logits[level * out.count + place] = logit;
  }

  [[nodiscard]] AMPFLASH_HOST_DEVICE int first_token(int index) const {
    return index / out.count * proposals.shard_size;
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE bool exists(int index) const {
    return first_token(index) + index % out.count < proposals.head_size;
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE const Sampled& best_of(int level, int index) const {
    return proposals
        .best[proposals.index(index / out.count, level / proposals.depth, sequences, level % proposals.depth)];
  }
};

// Looks up the two vectors whose dot product ScoreSuccessors takes, one element a call. `level` is as in
// CandidateTable, and `column` is the candidate's index * width + the dimension.
struct LookUpCandidates {
  // The outputs, both [level][candidate][width]. `before` gets the embeddings of the previous position's candidates,
  // multiplied elementwise by this position's row of `projected`. `after` gets this position's candidates' embeddings.
  float* before = nullptr;
  float* after = nullptr;
  CandidateTable candidates;
  Proposals proposals;
  RoundStart start;
  const Bf16* projected = nullptr;  // each draft position's hidden state, projected to the embeddings' width
  Matrix predecessors;              // the embedding table for `before`
  Matrix successors;                // the embedding table for `after`

  AMPFLASH_HOST_DEVICE void operator()(int level, int column) const {
    const int width = successors.inputs;
    const int index = level * candidates.count + column / width;
    const int dim = column % width;
    const int sequence = level / proposals.depth;
    const int depth = level % proposals.depth;
    const TokenId previous = depth == 0 ? start.anchor(sequence) : candidates.tokens[index - candidates.count];
    const Bf16 state = projected[proposals.index(0, sequence, start.sequences, depth) * width + dim];
    const float weighted = embedded_value({.tokens = &previous, .table = predecessors}, 0, dim) * to_float(state);
    after[index * width + dim] = embedded_value({.tokens = candidates.tokens, .table = successors}, index, dim);
    before[index * width + dim] = weighted;
  }
};

// Fills CandidateTable::scores, so that the beam search only has to look scores up. Each call scores one candidate
// token of a draft position (`level`), assuming one candidate of the position before. `pair` is that previous
// candidate's index * count + this candidate's index.
struct ScoreSuccessors {
  CandidateTable candidates;
  const float* before = nullptr;  // from LookUpCandidates, like `after`
  const float* after = nullptr;
  int width = 0;  // a multiple of 8

  AMPFLASH_HOST_DEVICE void operator()(int level, int pair) const {
    struct alignas(16) Block {
      float at[8];
    };
    const int count = candidates.count;
    const int blocks = width / 8;
    const Block* left = reinterpret_cast<const Block*>(before) + int64_t{level * count + pair / count} * blocks;
    const Block* right = reinterpret_cast<const Block*>(after) + int64_t{level * count + pair % count} * blocks;
    float score = candidates.logits[level * count + pair % count];
    for (int block = 0; block < blocks; ++block) {
      const Block a = left[block];
      const Block b = right[block];
      for (int i = 0; i < 8; ++i) score += a.at[i] * b.at[i];
    }
    candidates.scores[level * count * count + pair] = score;
  }
};

// One step of DFlash2's beam search. For each beam entry (row), sorts the candidate tokens of draft position `depth` by
// their precomputed score after that entry's token.
struct SelectCandidates {
  Sampled* out = nullptr;  // one ranked list for each row, covering all vocabulary shards
  CandidateTable candidates;
  const TokenId* tokens = nullptr;  // each row's latest draft token
  int beam_width = 1;
  int levels = 0;  // how many draft positions `candidates` holds for each sequence
  int depth = 0;

  AMPFLASH_HOST_DEVICE void operator()(int row, int index) const {
    const int count = candidates.count;
    const int first = (row / beam_width * levels + depth) * count;
    int before = 0;
    for (int other = 0; depth > 0 && other < count; ++other) {
      before = candidates.tokens[first - count + other] == tokens[row] ? other : before;
    }
    const float* scores = candidates.scores + int64_t{first + before} * count;
    const int place = place_among(scores, count, index);
    out[row].top_ids[place] = candidates.tokens[first + index];
    out[row].top_logits[place] = scores[index];
    if (place > 0) return;
    float total = 0;
    for (int other = 0; other < count; ++other) total += expf(scores[other] - scores[index]);
    out[row].log_total = scores[index] + logf(total);
  }
};

}  // namespace ampflash
