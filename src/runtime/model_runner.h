#pragma once

#include <functional>
#include <span>
#include <vector>

#include "cache/rank_cache.h"
#include "runtime/loaded_models.h"
#include "runtime/prompt_scorer.h"

namespace ampflash {

// The bytes that one rank needs apart from its cache, and the bytes of weights that it reads in a round.
struct Footprint {
  size_t weights = 0;
  size_t tower = 0;        // the vision tower's matrices, which may stay in host memory
  size_t activations = 0;  // scratch memory and the step's buffers included
  std::vector<size_t> scratch_regions;
  Workload workload;  // the largest operand shapes, from which the back end sizes its workspace
  size_t target_round_bytes = 0;
  size_t drafter_round_bytes = 0;
};

// A round's result for one sequence. It stays valid until two more rounds are queued, as the second reuses its buffer.
struct Outcome {
  const Acceptance& acceptance;
  std::span<const Sampled> choices;  // the token that the target samples after each row of the sequence's draft tree
};

// A prefill step's results, with an item for each chunk.
struct Prefilled {
  std::span<const Sampled> choices;  // only a prompt's last chunk gets a token
  std::vector<std::vector<PromptScore>> scores;
};

// Runs steps on one rank. Every rank runs every step and gets the same results, so only rank 0's are read.
class ModelRunner {
 public:
  // Finds the footprint by building a runner whose allocators only count bytes. That checks every tensor, but allocates
  // and loads nothing.
  static Footprint measure(const CheckedSpec& checked, Shard shard);

  ModelRunner(const CheckedSpec& checked, Rank& rank, const Footprint& footprint, const MemoryPlan& plan, int threads);

  // Allocates the pinned host memory that the step needs to swap out KV cache pages. All ranks must finish this before
  // any starts the step.
  void prepare(const Step& step) { memory_.cache.prepare(step.moves); }

  // Runs a prefill step. `inputs` has an item for each chunk.
  Prefilled prefill(const Step& step, std::span<const RoundInput> inputs, const RuleLists& lists);

  // A round is queued in two parts, so that the host can make a grammar's masks while the target verifies the drafts.
  void queue_verification(const Round& round);
  void queue_acceptance(const Round& round) const;
  // Waits until the host can read the draft trees. Only for rounds with a grammar, between the two calls above.
  void wait_for_drafts() const { wait(Mark::kDrafts); }
  void wait_for_acceptance(const Round& round) const;
  [[nodiscard]] Outcome outcome(const Round& round, int sequence) const;
  [[nodiscard]] std::vector<Draft> traced_drafts(const Round& round, int sequence) const;

  void set_draft_embedding_scale(float scale) const;
  // Call this before the first round, since a CUDA graph keeps the arithmetic that it was captured with.
  void set_tuning(const Tuning& tuning) { tuning_ = tuning; }

  // Autotuning builds passes of its own from the members below.
  [[nodiscard]] const Target& target() const { return *models_.target; }
  [[nodiscard]] const Drafter& drafter() const { return *models_.drafter; }
  [[nodiscard]] StepBuffers& buffers() { return buffers_; }
  [[nodiscard]] Pass prefill_pass(int sequences, int rows, int max_rows) const;
  // Queues the step's KV cache page copies and the upload of its inputs. Returns the forward pass over its rows.
  Pass start_prefill(const Step& step);

 private:
  struct Memory {
    Arena weights;
    Arena tower;
    bool tower_on_host = false;
    Arena activations;
    RankCache cache;
  };

  ModelRunner(const CheckedSpec& checked, Rank& rank, Memory memory, const std::vector<size_t>& regions, int threads);
  [[nodiscard]] Activations take_activations();
  [[nodiscard]] Activations take_logit_activations();
  [[nodiscard]] std::span<CachePlane> upload_path_commits();

  [[nodiscard]] KvCache cache() const { return {&checked_.layout, memory_.cache.blocks(), buffers_.tables.device()}; }
  // A pass over the last row of each chunk in the current prefill step.
  [[nodiscard]] Pass logit_pass(int sequences) const;
  [[nodiscard]] Pass round_pass(const Round& round) const;
  [[nodiscard]] std::vector<ImageRows> encode_images(const Step& step) const;
  void queue(const Round& round, int part, const std::function<void()>& work) const;
  void wait(Mark mark) const;

  const CheckedSpec& checked_;
  Rank& rank_;
  Memory memory_;
  Scratch scratch_;
  LoadedModels models_;
  Activations activations_;
  Activations logit_activations_;
  KeySpan* image_spans_;
  StepBuffers buffers_;
  PromptScorer scorer_;
  std::span<CachePlane> path_commits_;
  Mirrored<Sampled> traced_proposals_;
  Tuning tuning_;
};

}  // namespace ampflash
