#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cache/rank_cache.h"
#include "runtime/image_inputs.h"
#include "runtime/loaded_models.h"
#include "runtime/prompt_scorer.h"

namespace ampflash {

// One rank's memory needs in bytes, without the KV cache, and the bytes of weights that it reads in one decoding round.
struct Footprint {
  size_t weights = 0;
  size_t tower = 0;        // the vision tower's matrices, which may stay in host memory
  size_t activations = 0;  // includes scratch memory and the buffers for a step's inputs and outputs
  std::vector<size_t> scratch_regions;
  Workload workload;  // the largest operand shapes, from which the back end sizes its workspace
  size_t target_round_bytes = 0;
  size_t drafter_round_bytes = 0;
};

// One sequence's result from a round of speculative decoding. It points into a host buffer that every second round
// reuses, so the outcome of round n is valid only until round n + 2 is queued.
struct Outcome {
  const Acceptance& acceptance;
  std::span<const Sampled> choices;  // the token that the target samples after each row of the sequence's draft tree
};

// A prefill step's results. Both fields have one item for each chunk in the step.
struct Prefilled {
  std::span<const Sampled> choices;  // the sampled token; valid only for a chunk that ends its prompt
  std::vector<std::vector<PromptScore>> scores;
};

// Runs steps on one rank. Every rank runs every step and gets the same results, so only rank 0's are read.
class ModelRunner {
 public:
  // Finds the footprint by building a runner whose allocators only count bytes. This also checks every tensor's name,
  // shape and type, but allocates no device memory and uploads no weights.
  static Footprint measure(const CheckedSpec& checked, Shard shard);

  ModelRunner(const CheckedSpec& checked, Rank& rank, const Footprint& footprint, const MemoryPlan& plan, int threads);

  [[nodiscard]] const Rank& rank() const { return rank_; }
  [[nodiscard]] RankCache& rank_cache() { return memory_.cache; }

  // Whether `reload_weights` restores the buffer that starts at this address.
  [[nodiscard]] bool is_weight_buffer(const std::byte* buffer) const {
    return buffer == memory_.weights.base() || buffer == memory_.tower.base();
  }
  // Loads the weights from their files again, to the addresses that they had. This may overwrite the activations.
  void reload_weights(const Footprint& footprint, int threads);

  // Runs a prefill step. `inputs` holds the sampling settings for each of the step's chunks.
  Prefilled prefill(const Step& step, std::span<const RoundInput> inputs, const RuleLists& lists);

  // A decoding round is queued in two calls: drafting and the target's forward pass, then sampling and acceptance.
  // Between them, the host computes grammar masks while the device works.
  void queue_verification(const Round& round);
  void queue_acceptance(const Round& round) const;
  // Waits until the host can read the draft tokens, which it needs to compute grammar masks. Call it after
  // `queue_verification`, and only if `round.has_grammar`.
  void wait_for_drafts() const { wait(Mark::kDrafts); }
  void wait_for_acceptance(const Round& round) const;
  [[nodiscard]] Outcome outcome(const Round& round, int sequence) const;
  [[nodiscard]] std::vector<Draft> traced_drafts(const Round& round, int sequence) const;

  void set_draft_embedding_scale(float scale) const;
  // Sets the precision that the kernels use, and whether matmuls are fused. Call it before decoding starts: a CUDA
  // graph that is already captured keeps the old settings.
  void set_tuning(const Tuning& tuning) { tuning_ = tuning; }

  // The members below are public for the autotuner, which times parts of a forward pass.
  [[nodiscard]] const Target& target() const { return *models_.target; }
  [[nodiscard]] const Drafter& drafter() const { return *models_.drafter; }
  [[nodiscard]] StepBuffers& buffers() { return buffers_; }
  [[nodiscard]] Pass prefill_pass(int sequences, int rows, int max_rows) const;
  // Queues the step's KV cache page copies and the upload of its inputs. Returns the description of its forward pass,
  // which the caller then runs.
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
  // Describes the pass that computes logits in a prefill step. It has one row for each chunk: the chunk's last.
  [[nodiscard]] Pass logit_pass(int sequences) const;
  [[nodiscard]] Pass round_pass(const Round& round) const;
  void queue(const Round& round, int part, const std::function<void()>& work) const;
  void wait(Mark mark) const;

  const CheckedSpec& checked_;
  Rank& rank_;
  Memory memory_;
  Scratch scratch_;
  LoadedModels models_;
  Activations activations_;
  Activations logit_activations_;
  std::optional<ImageInputs> images_;  // empty for a model that serves only text
  StepBuffers buffers_;
  PromptScorer scorer_;
  std::span<CachePlane> path_commits_;
  Mirrored<Sampled> traced_proposals_;
  Tuning tuning_;
};

}  // namespace ampflash
