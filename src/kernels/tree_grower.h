// Builds the draft trees to verify, always adding the node that is likeliest to be accepted (DDTree, arXiv 2604.12989).
// The CPU and the GPU share this code.
//
// A node's `chance` of acceptance is its parent's chance times its token's probability. That is normally the drafter's
// probability p. But if the path to the parent follows prompt lookup's draft, let g = ngram_chance() be the
// probability that this draft's next token is right. That token gets g + (1 - g) * p, and any other gets (1 - g) * p.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/round.h"

namespace ampflash {

// Grows the draft trees. The `workers` argument runs the loops, on one CPU thread or on a thread block whose threads
// share one TreeGrower. It has two methods:
// - each(count, task) calls task(index) for every index below `count`;
// - best(count, score) returns the first index with the highest score(index), or -1 if all scores are negative.
class TreeGrower {
 public:
  template <typename Workers>
  AMPFLASH_HOST_DEVICE void grow(const TreeArgs& args, const Workers& workers) {
    const int sequences = args.start.sequences;
    workers.each(sequences * args.proposals.lists(), [&](int list) { rank_tokens(args, list); });
    workers.each(sequences, [&](int sequence) { add_root(args, sequence); });
    int count = sequences;
    for (; count < args.shape.rows; ++count) {
      const int parent = workers.best(count, [&](int index) {
        const Tree& tree = trees_[nodes_[index].sequence];
        return tree.rows < tree.max_rows ? nodes_[index].offer : kNoOffer;
      });
      if (parent < 0) break;
      workers.each(1, [&](int) { add_child(args, parent, count); });
    }
    workers.each(1, [&](int) { place_trees(args); });
    workers.each(args.shape.rows,
                 [&](int index) { index < count ? write_row(args, nodes_[index]) : write_spare_row(args, index); });
  }

 private:
  static constexpr float kNoOffer = -1;
  static constexpr int kNoList = -1;

  // The tokens that the drafter proposes as children of one tree node, likeliest first.
  struct List {
    int link;
    int count;
    std::array<TokenId, kProposedTokens> tokens;
    std::array<float, kProposedTokens> chances;
  };

  struct Tree {
    int rows;
    int max_rows;
    int first_row;
    int cached;
    // The length of prompt lookup's match: how many tokens, up to and including the tree's root, repeat earlier text.
    int ngram_matched;
    int ngram_count;
    const TokenId* ngram;  // the tokens that prompt lookup proposes after the root
  };

  struct Node {
    int sequence;
    int parent;
    int depth;
    int row;
    TokenId token;
    uint32_t ancestors;
    float chance;
    int list;
    int next_proposal;
    // Whether the path to this node follows prompt lookup's draft, and that draft continues past the node.
    bool on_ngram;
    bool ngram_taken;
    bool offers_ngram;
    TokenId offered;  // this node's best child that is not yet in the tree
    float offer;      // the estimated probability that the child `offered` is accepted
  };

  AMPFLASH_HOST_DEVICE static void insert(List& list, TokenId token, float weight) {
    int place = list.count;
    for (; place > 0 && weight > list.chances[place - 1]; --place) {
      if (place == kProposedTokens) continue;
      list.tokens[place] = list.tokens[place - 1];
      list.chances[place] = list.chances[place - 1];
    }
    if (place == kProposedTokens) return;
    list.tokens[place] = token;
    list.chances[place] = weight;
    list.count += list.count < kProposedTokens ? 1 : 0;
  }

  AMPFLASH_HOST_DEVICE void rank_tokens(const TreeArgs& args, int index) {
    const Proposals& proposals = args.proposals;
    const int sequence = index / proposals.lists();
    const int number = index % proposals.lists();
    const Sampled* best = proposals.best + proposals.index(0, sequence, args.start.sequences, number);
    List& list = lists_[index];
    list.link = best->token;
    list.count = 0;
    const float total =
        proposals.weigh(best, args.start.sequences * proposals.block_rows, args.start.inputs[sequence].settings,
                        args.start.cached(sequence) + 1 + number / proposals.slots(),
                        [&](int /*place*/, TokenId token, float weight) { insert(list, token, weight); });
    // fmaxf turns a NaN from a broken drafter into 0, so generation goes on and only the acceptance rate suffers.
    for (int place = 0; place < list.count; ++place) list.chances[place] = fmaxf(list.chances[place] / total, 0);
  }

  AMPFLASH_HOST_DEVICE void add_root(const TreeArgs& args, int sequence) {
    const RoundInput& input = args.start.inputs[sequence];
    const int unread = args.start.unread(sequence);
    const Tree tree{.rows = 1,
                    .max_rows = std::min(args.shape.max_rows, 1 + input.max_drafts),
                    .cached = args.start.cached(sequence),
                    .ngram_matched = input.ngram.matched + unread,
                    .ngram_count = args.start.ngram_left(sequence),
                    .ngram = input.ngram.tokens.data() + unread};
    Node root{.sequence = sequence,
              .token = args.start.anchor(sequence),
              .ancestors = 1,
              .chance = 1,
              .list = args.proposals.depth > 0 ? sequence * args.proposals.lists() : kNoList,
              .on_ngram = tree.ngram_count > 0};
    find_offer(tree, root);
    trees_[sequence] = tree;
    nodes_[sequence] = root;
  }

  AMPFLASH_HOST_DEVICE void find_offer(const Tree& tree, Node& node) const {
    const float ngram_share = node.on_ngram ? ngram_chance(tree.ngram_matched + node.depth) : 0;
    const TokenId ngram_token = node.on_ngram ? tree.ngram[node.depth] : -1;
    float ngram_probability = ngram_share;
    float of_proposal = kNoOffer;
    if (node.list != kNoList) {
      const List& list = lists_[node.list];
      for (int place = 0; node.on_ngram && place < list.count; ++place) {
        if (list.tokens[place] == ngram_token) ngram_probability += (1 - ngram_share) * list.chances[place];
      }
      if (node.next_proposal < list.count && list.tokens[node.next_proposal] == ngram_token) ++node.next_proposal;
      if (node.next_proposal < list.count) {
        of_proposal = (1 - ngram_share) * list.chances[node.next_proposal];
        node.offered = list.tokens[node.next_proposal];
      }
    }
    node.offers_ngram = node.on_ngram && !node.ngram_taken && ngram_probability >= of_proposal;
    if (node.offers_ngram) node.offered = ngram_token;
    const float best = node.offers_ngram ? ngram_probability : of_proposal;
    node.offer = best < 0 ? kNoOffer : node.chance * best;
  }

  // Finds the tokens that the drafter proposes after `parent.offered`, the child about to be added. Returns their index
  // in `lists_`, or kNoList if there are none.
  [[nodiscard]] AMPFLASH_HOST_DEVICE int list_after(const TreeArgs& args, const Node& parent) const {
    const Proposals& proposals = args.proposals;
    if (parent.list == kNoList || parent.depth + 1 >= proposals.depth) return kNoList;
    const int first = parent.sequence * proposals.lists() + (parent.depth + 1) * proposals.slots();
    // Without a beam search (`width` is 0), a position has only one list. With one, it has a list for each beam entry,
    // best first, and List::link says which draft the list continues. A chain takes the first list whatever its link:
    // after a near tie, the beam may hold another token than the chain, and a search by link would end the chain early.
    if (proposals.width == 0 || !args.shape.branches) return first;
    const int link = Proposals::link(parent.list - (first - proposals.width), parent.offered);
    int found = kNoList;
    for (int list = first; list < first + proposals.width; ++list) found = lists_[list].link == link ? list : found;
    return found;
  }

  // Adds a node's best remaining child to the tree. A single GPU thread runs this once for every draft token, so
  // latency matters. It therefore works on local copies of the nodes, which stay in registers.
  AMPFLASH_HOST_DEVICE void add_child(const TreeArgs& args, int parent_index, int child_index) {
    Node parent = nodes_[parent_index];
    const Tree tree = trees_[parent.sequence];
    Node child{.sequence = parent.sequence,
               .parent = parent_index,
               .depth = parent.depth + 1,
               .row = tree.rows,
               .token = parent.offered,
               .ancestors = parent.ancestors | 1U << tree.rows,
               .chance = parent.offer,
               .list = list_after(args, parent),
               .on_ngram = parent.offers_ngram && parent.depth + 1 < tree.ngram_count};
    parent.next_proposal += parent.offers_ngram ? 0 : 1;
    parent.ngram_taken |= parent.offers_ngram;
    parent.offer = kNoOffer;
    if (args.shape.branches) find_offer(tree, parent);
    find_offer(tree, child);
    trees_[parent.sequence].rows = tree.rows + 1;
    nodes_[parent_index] = parent;
    nodes_[child_index] = child;
  }

  AMPFLASH_HOST_DEVICE void place_trees(const TreeArgs& args) {
    int row = 0;
    for (int sequence = 0; sequence < args.start.sequences; ++sequence) {
      Tree& tree = trees_[sequence];
      args.out.row_starts[sequence] = tree.first_row = row;
      args.out.lengths[sequence] = tree.cached + tree.rows;
      row += tree.rows;
    }
    args.out.row_starts[args.start.sequences] = row;
  }

  AMPFLASH_HOST_DEVICE void write_row(const TreeArgs& args, const Node& node) const {
    const RoundInput& input = args.start.inputs[node.sequence];
    const int row = trees_[node.sequence].first_row + node.row;
    args.out.tokens[row] = node.token;
    args.out.ancestors[row] = node.ancestors;
    SamplingRow settings = input.settings;
    settings.position = trees_[node.sequence].cached + 1 + node.depth;
    settings.mask = settings.mask == kMaskOfRow ? row : input.mask_at(settings.position);
    args.settings[row] = settings;
    if (settings.penalties.count == 0) return;

    RecentTokens& recent = args.recent[row];
    const int unread = args.start.unread(node.sequence);
    recent.count = unread + node.depth;
    for (int index = 0; index < unread; ++index)
      recent.tokens[index] = args.start.previous(node.sequence).tokens[index];
    for (const Node* draft = &node; draft->depth > 0; draft = &nodes_[draft->parent]) {
      recent.tokens[unread + draft->depth - 1] = draft->token;
    }
  }

  AMPFLASH_HOST_DEVICE static void write_spare_row(const TreeArgs& args, int row) {
    args.out.tokens[row] = 0;
    args.settings[row] = {};
  }

  std::array<List, kMaxLogitRows> lists_;
  std::array<Tree, kMaxLogitRows> trees_;
  std::array<Node, kMaxLogitRows> nodes_;
};

}  // namespace ampflash
