#pragma once

#include <map>
#include <vector>

#include "drafters/limits.h"
#include "drafters/ngram_lookup.h"
#include "scheduler/row_budget.h"
#include "scheduler/scheduler.h"

namespace ampflash {

// The plan for one round of speculative decoding, from which each rank queues its kernels.
struct Round {
  // An entry's `sequence` is set to null if its results must be ignored, because the request has ended or its grammar
  // has rejected an earlier token.
  Step step;
  TreeShape shape;
  std::vector<RoundInput> inputs;
  RuleLists lists;
  bool has_grammar = false;  // some request needs a grammar mask for each draft token, so the host must read the drafts
  bool is_traced = false;    // some request wants the drafter's logits
  bool drafts_rare_tokens = true;  // if false, the drafter's LM head skips the seldom-used token ids
  int max_length = 0;              // an upper bound on the sequences' lengths in tokens; 0 means no bound
  int slot = 0;                    // which of two alternating sets of pinned host buffers the round uses

  [[nodiscard]] int sequences() const { return static_cast<int>(inputs.size()); }
  [[nodiscard]] bool drafts() const { return shape.max_rows > 1; }
};

// Decides which sequences run in each round, and what they draft.
class RoundPlanner {
 public:
  // A nonzero `forced_acceptance` forces that mean number of tokens a round, for benchmarks. Without `prefix_caching`,
  // prompt lookup searches only a request's own text. `token_texts` has each token's bytes, for prompt lookup.
  RoundPlanner(const DrafterLimits& drafter, int vocab_size, double forced_acceptance, bool prefix_caching = false,
               std::vector<std::string> token_texts = {});

  // Also resets the overall acceptance rates, because so far they come only from autotuning's requests.
  void set_costs(const RoundCosts& costs) {
    costs_ = costs;
    overall_ = {};
  }

  // Plans a round for the sequences in `step`. `behind` means that the previous round is still running, so the tokens
  // that it generates are not yet appended to the sequences.
  Round plan(Step step, bool behind);
  // Whether the next round may be queued before the host has read this round's tokens.
  [[nodiscard]] static bool can_follow(const Round& round);

  void note_acceptance(RequestId id, int rows, const Acceptance& acceptance);
  // `rows` is how many of the round's rows held a token, and `distinct` how many experts a layer read, on average.
  void note_experts(const Round& round, int rows, double distinct) {
    costs_.expert_spread.learn(round.sequences(), rows, distinct);
  }
  // Adds the sequence's new tokens to prompt lookup's n-gram index. One call adds only a limited slice of the prompt,
  // so a long prompt takes several. `plan` also does this, before it looks up a draft.
  void index(const Sequence& sequence);
  void forget(RequestId id);
  void forget_ended_requests() { lookup_.clear(); }

 private:
  [[nodiscard]] size_t fitting_sequences(const Step& step) const;
  [[nodiscard]] bool looks_up(const Sequence& sequence) const;
  [[nodiscard]] bool needs_rare_tokens(const Sequence& sequence) const;
  // Chooses how many tokens the round verifies. May also remove the round's last sequences, if a smaller batch gives
  // more tokens a second.
  TreeShape choose_shape(Round& round);
  TreeShape choose_by_costs(Round& round, std::span<RowDemand> demands);
  [[nodiscard]] TreeShape shape_for(int sequences, int rows) const;

  struct Record {
    DraftRecord drafts;
    int64_t rounds = 0;
    int64_t last_round = -1;
    int index = 0;  // the sequence's position among those that ran in round number `last_round`
    // The draft from prompt lookup, and the sequence's length when it was looked up. The draft is reused until that
    // length changes.
    NgramDraft ngram{};
    int looked_up_length = 0;
  };

  DrafterLimits drafter_;
  int vocab_size_;
  double forced_acceptance_;
  NgramLookup lookup_;
  RoundCosts costs_;
  std::map<RequestId, Record> records_;
  DraftRecord overall_;
  DraftAllowance allowance_;  // pauses drafting when it costs more time than it saves; only for models with experts
  int64_t planned_ = 0;
};

}  // namespace ampflash
