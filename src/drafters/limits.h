// How much each kind of drafter can draft in a round. The scheduler plans rounds from this alone.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/range.h"
#include "kernels/round.h"

namespace ampflash {

// No sequence's draft tree may have more tokens than this factor times the batch's average tree size. Attention's grid
// is sized for the largest tree allowed, so a higher limit would launch more idle thread blocks.
inline constexpr int kMostTimesAverageRows = 2;

// DFlash drafts a block of `block_rows` tokens for each sequence. Returns the block size to use, which is smaller if
// the whole batch would exceed kMaxLogitRows tokens.
inline int fitting_block_rows(int block_rows, int sequences) { return std::min(block_rows, kMaxLogitRows / sequences); }

// The block size that DFlash uses when the target will verify `rows` tokens over all `sequences`. With several
// sequences it may be less than `fitting_block_rows` allows, since drafting tokens that the target has no room to
// verify would only cost time.
int drafted_block_rows(int block_rows, int sequences, int rows);

// The beam width for a search of `steps` steps, when the target will verify `rows` tokens over all `sequences`.
int beam_width(int sequences, int rows, int steps);

enum class Drafting : uint8_t { kChains, kTrees, kTreesWithLookup };

// What the scheduler needs to know about a drafter, whatever its kind.
struct DrafterLimits {
  int depth = 0;       // the most consecutive tokens that it can draft
  int block_rows = 0;  // the block size of a drafter that predicts a whole block in one pass (DFlash); otherwise 0
  bool trees = false;  // its drafts may branch
  // The shortest and longest n-gram that prompt lookup matches. 0 turns prompt lookup off.
  int min_match = 0;
  int max_match = 0;
  bool lookup_only = false;   // prompt lookup is the only source of drafts; there is no draft model
  bool reruns_nodes = false;  // each step of its beam search also recomputes the drafts of all earlier steps
  // The ids of tokens that English text and code seldom use. The drafter's LM head skips them, except in a round with
  // Pass::drafts_rare_tokens.
  Range rare_tokens;

  // The limits of a draft model, as opposed to prompt lookup alone.
  static DrafterLimits of_model(Drafting drafting, int depth, int block_rows, Range rare_tokens = {});

  // Whether the drafter runs one forward pass for each draft token.
  [[nodiscard]] bool is_autoregressive() const { return depth > 0 && block_rows == 0 && !lookup_only; }
  // How many forward passes an autoregressive drafter runs, when the target will verify `rows` tokens in all.
  [[nodiscard]] int steps(int sequences, int rows) const;
  // The beam's width: how many of a sequence's drafts each forward pass of an autoregressive drafter extends.
  [[nodiscard]] int step_width(int sequences, int rows) const;
  // The most KV cache positions that one sequence writes in one round of drafting and verifying.
  [[nodiscard]] int lookahead() const { return trees ? kMaxTreeRows : std::max(block_rows, 1 + depth); }
};

// Throws unless `depth` is a valid num_speculative_tokens.
void check_depth(int depth);

}  // namespace ampflash
