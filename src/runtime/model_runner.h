#pragma once

#include <functional>
#include <span>
#include <vector>

#include "cache/rank_cache.h"
#include "runtime/loaded_models.h"
#include "runtime/prompt_scorer.h"

namespace ampflash {

// One rank's memory needs apart from the KV cache, and the bytes of weights that it reads in one decoding round.
struct Footprint {
  size_t weights = 0;
  size_t tower = 0;        // the vision tower's matrices, which may stay in host memory
  size_t activations = 0;  // includes scratch memory and the buffers for a step's inputs and outputs
  std::vector<size_t> scratch_regions;
  Workload workload;  // the largest operand shapes, from which the back end sizes its workspace
  size_t target_round_bytes = 0;
  size_t drafter_round_bytes = 0;
};

// One sequence's result from a round of speculative decoding. It refers to one of two alternating host buffers, so it
// is valid only until the round after the next is queued.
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

  // A decoding round is queued in two calls: drafting and the target's forward pass, then sampling and acceptance.
  // Between them, the host computes grammar masks while the device works.
  void queue_verification(const Round& round);
  void queue_acceptance(const Round& round) const;
  // Waits until the host can read the draft tokens, which it needs to compute grammar masks. Call it after
  // `queue_verification`, and only if the batch has a grammar.
  void wait_for_drafts() const { wait(Mark::kDrafts); }
  void wait_for_acceptance(const Round& round) const;
  [[nodiscard]] Outcome outcome(const Round& round, int sequence) const;
  [[nodiscard]] std::vector<Draft> traced_drafts(const Round& round, int sequence) const;

  void set_draft_embedding_scale(float scale) const;
  // Sets the kernels' precision and fusion. Call it before decoding starts: a CUDA graph that is already captured keeps
  // the old settings.
  void set_tuning(const Tuning& tuning) { tuning_ = tuning; }

  // The members below are public for the autotuner, which times parts of a forward pass.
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
