#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/blueprint.h"

namespace ampflash {

// Bytes that a worker takes, apart from its cache.
struct Footprint {
  size_t weights = 0;
  size_t activations = 0;
  size_t inputs = 0;
  size_t outputs = 0;
  size_t round_weights = 0;  // not taken, but read in every round
  Workload workload;         // the back end takes a workspace for it
};

// What a step found for one sequence.
struct Outcome {
  std::span<const Sampled> choices;  // the accepted drafts and one more token; none inside a prompt
  int drafted = 0;
  std::vector<Draft> drafts;  // if traced
};

// One rank's models and buffers. Every rank runs every step, and all find the same.
class Worker {
 public:
  // Checks every tensor and adds up the bytes, but allocates and loads nothing.
  static Footprint measure(const Blueprint& blueprint, Shard shard);

  Worker(const Blueprint& blueprint, Rank& rank, const Footprint& footprint, const MemoryPlan& plan, int threads);

  // The outcomes hold until the next step.
  std::vector<Outcome> run(const Step& step);

  void set_draft_embedding_scale(float scale);

 private:
  struct Memory {
    Arena weights;
    Arena activations;
    RankCache cache;
    Mirror inputs;
    Mirror outputs;
  };

  Worker(const Blueprint& blueprint, Rank& rank, Memory memory, int threads);
  void take_buffers();
  [[nodiscard]] Workload workload() const;

  Outcome prefill(const Sequence& sequence, int rows);
  std::vector<Outcome> round(std::span<Sequence* const> sequences);
  void draft_and_verify(const Pass& pass) const;

  [[nodiscard]] Pass pass_of(int sequences, int rows_each, bool is_round) const;
  void stage_sequence(int index, const Sequence& sequence, int rows_each);
  void stage_choice(int row, const Sequence& sequence, int position);
  void upload_inputs(int sequences);
  void sample(const Pass& pass, int first_row, int rows) const;
  void download_choices(int rows) const;

  const Blueprint& blueprint_;
  Rank& rank_;
  Memory memory_;
  std::unique_ptr<Target> target_;
  std::unique_ptr<Drafter> drafter_;
  Activations activations_;

  Mirrored<TokenId> tokens_;
  Mirrored<int32_t> row_starts_;
  Mirrored<int32_t> lengths_;
  Mirrored<SamplingRow> settings_;
  Mirrored<int32_t> tables_;
  uint32_t* masks_ = nullptr;
  std::vector<const TokenMask*> staged_masks_;
  Mirrored<int32_t> accepted_;
  Mirrored<Sampled> choices_;
};

}  // namespace ampflash
