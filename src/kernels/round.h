// The bookkeeping of a round of speculative decoding (draft, verify, accept). The host may queue a round before it has
// read the previous round's tokens, so sequence lengths, draft trees and acceptance are all computed on the device.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/attention_mask.h"
#include "kernels/operations.h"
#include "kernels/sampling.h"

namespace ampflash {

inline constexpr int kMaxLogitRows = 128;  // the most tokens that get logits in one pass, drafts included
static_assert(kMaxLogitRows == PartialSums::kMostRows, "the matmuls of any round may leave partial sums");
inline constexpr int kMaxDepth = kMaxTreeRows - 1;
// How many of its likeliest tokens a drafter reports for each position.
inline constexpr int kProposedTokens = 8;
// A special value of RoundInput::settings.mask: row i of the batch uses token mask i. A grammar needs this, because the
// tokens that it allows differ at each node of a draft tree.
inline constexpr int kMaskOfRow = -2;

// A draft from prompt lookup: the tokens that followed an earlier occurrence of the sequence's last `matched` tokens.
// The host may make it while the previous round is still running, and that round's output then uses up the draft's
// first tokens. So it has room for two rounds of tokens.
struct NgramDraft {
  int matched = 0;
  int count = 0;
  std::array<TokenId, 2 * kMaxTreeRows> tokens{};
};

// The estimated probability that an n-gram draft's next token is right, after a match of `matched` tokens.
AMPFLASH_HOST_DEVICE inline float ngram_chance(int matched) {
  constexpr float kEvenOddsSquared = 40;  // a match of about six tokens gives 50%
  const auto square = static_cast<float>(matched * matched);
  return square / (square + kEvenOddsSquared);
}

// What the host knows about one sequence when it queues a round of speculative decoding.
struct RoundInput {
  int cached = 0;
  TokenId anchor = 0;  // the sequence's last token, which is not in the KV cache yet
  // True if the host had not yet read the previous round's output. `cached` and `anchor` are then out of date, and
  // RoundStart's methods of the same names give the current values.
  bool behind = false;
  int shift = 0;  // the sequence's index in the previous round, minus its index in this one
  SamplingRow settings;
  int early_mask = kNoMask;  // replaces settings.mask at positions below `early_end`
  int early_end = 0;
  int max_drafts = kMaxDepth;
  int forced = -1;  // for benchmarks: if >= 0, accept this many draft tokens whether or not they are right
  NgramDraft ngram;

  [[nodiscard]] AMPFLASH_HOST_DEVICE int mask_at(int position) const {
    return position < early_end ? early_mask : settings.mask;
  }
};

struct Acceptance {
  // How many tokens the round adds to the sequence: the accepted drafts, plus the target's own next token.
  int count;
  std::array<uint8_t, kMaxTreeRows> rows;  // for each token, the draft tree node whose logits it was sampled from
  std::array<TokenId, kMaxTreeRows> tokens;
};

struct RoundStart {
  const RoundInput* inputs = nullptr;
  // Each sequence's accepted tokens from the previous round, until this round's accept_drafts() overwrites them.
  Acceptance* acceptances = nullptr;
  int sequences = 0;

  [[nodiscard]] AMPFLASH_HOST_DEVICE const Acceptance& previous(int sequence) const {
    return acceptances[sequence + inputs[sequence].shift];
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int unread(int sequence) const {
    return inputs[sequence].behind ? previous(sequence).count : 0;
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int cached(int sequence) const {
    return inputs[sequence].cached + unread(sequence);
  }
  [[nodiscard]] AMPFLASH_HOST_DEVICE TokenId anchor(int sequence) const {
    return unread(sequence) > 0 ? previous(sequence).tokens[unread(sequence) - 1] : inputs[sequence].anchor;
  }
  // How many tokens of the prompt-lookup draft are still usable. The host made that draft without knowing the unread
  // output of the previous round. If the draft starts with that output, the rest of it is usable; if not, none is.
  [[nodiscard]] AMPFLASH_HOST_DEVICE int ngram_left(int sequence) const {
    const NgramDraft& ngram = inputs[sequence].ngram;
    if (ngram.count <= unread(sequence)) return 0;
    for (int index = 0; index < unread(sequence); ++index) {
      if (previous(sequence).tokens[index] != ngram.tokens[index]) return 0;
    }
    return ngram.count - unread(sequence);
  }
};

// The input of a forward pass in speculative decoding. Each sequence's first row is its last generated token.
struct RoundRows {
  TokenId* tokens = nullptr;
  int32_t* row_starts = nullptr;
  int32_t* lengths = nullptr;
  // The tree attention mask, one word for each row: bit i is set if the row attends to its sequence's i-th row. Unused
  // for a drafter's input.
  uint32_t* ancestors = nullptr;
};

// The arguments for writing a drafter's input. Each sequence gets `block_rows` tokens: its last token, followed by
// copies of `filler`.
struct BlockArgs {
  RoundRows out;
  RoundStart start;
  int block_rows = 0;
  TokenId filler = 0;
};

AMPFLASH_HOST_DEVICE inline void open_block(const BlockArgs& args, int sequence) {
  const int first = sequence * args.block_rows;
  args.out.tokens[first] = args.start.anchor(sequence);
  for (int row = 1; row < args.block_rows; ++row) args.out.tokens[first + row] = args.filler;
  if (sequence == 0) args.out.row_starts[0] = 0;
  args.out.row_starts[sequence + 1] = first + args.block_rows;
  args.out.lengths[sequence] = args.start.cached(sequence) + args.block_rows;
}

// The noise to add to a drafter's logit. The target samples argmax(logit + temperature * Gumbel noise), and the noise
// depends only on the seed, position and token. Adding the same noise when drafting raises the acceptance rate.
AMPFLASH_HOST_DEVICE inline float draft_noise(const SamplingRow& settings, int position, TokenId token) {
  // Above this temperature the noise dominates the ranking anyway, and exp(logit + noise) could overflow.
  constexpr float kHighestTemperature = 2;
  const float temperature = fminf(settings.temperature, kHighestTemperature);
  return temperature > 0 ? temperature * gumbel_noise(settings.seed, position, token) : 0;
}

// A drafter's output: its top tokens for each of the next `depth` positions. A "list" holds the top tokens that may
// follow one draft token.
//
// Plain DFlash predicts positions independently, so it has one list for each position. The other drafters run a beam
// search, and have `width` lists for each position. Each of those lists has a "link", which identifies the draft token
// that the list follows.
struct Proposals {
  // The link of an unused entry of the beam.
  static constexpr int kNoLink = -1;

  // The lists, each with the top kProposedTokens tokens of one vocabulary shard. Shape:
  // [shards][sequences][block_rows], where a sequence's lists start at `first_row`. In a beam search, a list's link
  // (see link()) is stored in Sampled::token.
  Sampled* best = nullptr;
  int depth = 0;
  int block_rows = 0;
  int first_row = 0;
  const TokenId* target_ids = nullptr;  // maps the ids of the drafter's LM head to the target's
  int head_size = 0;
  int shard_size = 0;
  // The beam search's width; 0 if the drafter runs none.
  int width = 0;

  // Makes a link: packs a draft token, and its parent's index in the beam (`slot`), into one integer.
  [[nodiscard]] AMPFLASH_HOST_DEVICE static int link(int slot, TokenId token) { return slot * kMaxVocabSize + token; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE static int slot_of(int link) { return link / kMaxVocabSize; }
  [[nodiscard]] AMPFLASH_HOST_DEVICE static TokenId token_of(int link) { return link % kMaxVocabSize; }

  [[nodiscard]] AMPFLASH_HOST_DEVICE int shards() const { return ceil_div(head_size, shard_size); }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int slots() const { return width > 0 ? width : 1; }
  // How many top-token lists the drafter produces for one sequence, over all draft positions.
  [[nodiscard]] AMPFLASH_HOST_DEVICE int lists() const { return depth * slots(); }
  [[nodiscard]] AMPFLASH_HOST_DEVICE int index(int shard, int sequence, int sequences, int list) const {
    return (shard * sequences + sequence) * block_rows + first_row + list;
  }

  // Computes a softmax over one draft position's logits, with draft_noise() added to those of the top tokens. Calls
  // visit(index, token, weight) for each top token and returns the denominator, so a token's probability is
  // weight / the returned value. Vocabulary shard s has its top tokens in `list[s * stride]`, and its j-th token gets
  // the index s * kProposedTokens + j.
  template <typename Visit>
  AMPFLASH_HOST_DEVICE float weigh(const Sampled* list, int stride, const SamplingRow& settings, int position,
                                   const Visit& visit) const {
    const int count = shards();
    float highest = -INFINITY;
    for (int shard = 0; shard < count; ++shard) highest = fmaxf(highest, list[int64_t{shard} * stride].top_logits[0]);
    float total = 0;
    for (int shard = 0; shard < count; ++shard) {
      const Sampled& top = list[int64_t{shard} * stride];
      const int first = shard * shard_size;
      total += expf(top.log_total - highest);
      for (int place = 0; place < kProposedTokens && first + place < head_size; ++place) {
        const TokenId token = target_ids[first + top.top_ids[place]];
        const float logit = top.top_logits[place] - highest;
        const float weight = expf(logit + draft_noise(settings, position, token));
        total += weight - expf(logit);
        visit(shard * kProposedTokens + place, token, weight);
      }
    }
    return total;
  }
};

struct TreeShape {
  // How many tokens the target verifies, over all sequences. If there are too few draft tokens, the rest is padding.
  int rows = 0;
  int max_rows = 1;       // the most of those tokens that belong to one sequence
  bool branches = false;  // false: each sequence's drafts form a single chain
};

// The arguments for building the draft trees. All sequences share one budget of `shape.rows` tokens to verify, which is
// spent on the draft tokens that are likeliest to be accepted.
struct TreeArgs {
  RoundRows out;
  // Outputs: the sampling settings and the recent tokens (for penalties) of each token in the draft trees.
  SamplingRow* settings = nullptr;
  RecentTokens* recent = nullptr;
  RoundStart start;
  TreeShape shape;
  Proposals proposals;
};

// Accepts drafts: from each tree's root, follows the child that equals the target's sampled token, while there is one.
struct AcceptArgs {
  RoundStart start;
  RoundRows trees;
  // The token that the target sampled at each row.
  const Sampled* choices = nullptr;
};

AMPFLASH_HOST_DEVICE inline void accept_drafts(const AcceptArgs& args, int sequence) {
  const int first = args.trees.row_starts[sequence];
  const int forced = args.start.inputs[sequence].forced;
  Acceptance& acceptance = args.start.acceptances[sequence];
  int count = 0;
  uint32_t path = 0;
  TokenId choice = 0;
  for (int row = 0; row < args.trees.row_starts[sequence + 1] - first; ++row) {
    const bool right = row == 0 || (forced < 0 ? args.trees.tokens[first + row] == choice : count <= forced);
    if (!right || args.trees.ancestors[first + row] != (path | 1U << row)) continue;
    path |= 1U << row;
    choice = args.choices[first + row].token;
    acceptance.rows[count] = row;
    acceptance.tokens[count++] = choice;
  }
  acceptance.count = count;
}

// One layer's keys, values or quantization scales in the KV cache. Sizes and strides count 32-bit words, whatever the
// cache's number format.
struct CachePlane {
  uint32_t* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int heads = 0;
  int head_words = 0;
  PageTable table;

  // Copies a token's cached data from position `from` to `to`. `word_step` threads share the work, and `first_word` is
  // this thread's index among them.
  AMPFLASH_HOST_DEVICE void copy(int sequence, int from, int to, int first_word, int word_step) const {
    const CachedToken source(table, sequence, from);
    const CachedToken destination(table, sequence, to);
    for (int word = first_word; word < heads * head_words; word += word_step) {
      const int head = word / head_words;
      uint32_t* column = data + word % head_words;
      column[destination.offset(*this, head)] = column[source.offset(*this, head)];
    }
  }
};

// Compacts the KV cache after a draft tree is verified: moves the accepted tokens' keys and values to their final
// positions in the sequence.
struct KeepPathArgs {
  const CachePlane* planes = nullptr;
  int plane_count = 0;
  const Acceptance* acceptances = nullptr;
  Sequences sequences;
};

// Moves the KV entries of one sequence's accepted drafts into consecutive positions. Entries only move to earlier
// positions, so moving the shallowest draft first never overwrites an entry that has yet to move.
AMPFLASH_HOST_DEVICE inline void keep_path(const KeepPathArgs& args, const CachePlane& plane, int sequence,
                                           int first_word, int word_step) {
  const Acceptance& acceptance = args.acceptances[sequence];
  const int anchor = sequence_extent(args.sequences, sequence).prefix();
  for (int depth = 1; depth < acceptance.count; ++depth) {
    if (acceptance.rows[depth] == depth) continue;
    plane.copy(sequence, anchor + acceptance.rows[depth], anchor + depth, first_word, word_step);
  }
}

}  // namespace ampflash
