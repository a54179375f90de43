// How a worker is built. worker.cpp has its steps.
#include <algorithm>

#include "backend/cpu_backend.h"
#include "engine/worker.h"

namespace ampflash {

Footprint Worker::measure(const Blueprint& blueprint, Shard shard) {
  Rank rank{shard, make_cpu_backend(1)};  // which is given nothing to do
  const Worker counted(blueprint, rank, Memory{}, 1);
  const Memory& memory = counted.memory_;
  return {memory.weights.used(),
          memory.activations.used(),
          memory.inputs.used(),
          memory.outputs.used(),
          counted.target_->decoder.matrix_bytes() + counted.target_->head.bytes() + counted.drafter_->round_bytes(),
          counted.workload()};
}

Worker::Worker(const Blueprint& blueprint, Rank& rank, const Footprint& footprint, const MemoryPlan& plan, int threads)
    : Worker(blueprint, rank,
             Memory{.weights = Arena(rank.backend->allocate(footprint.weights)),
                    .activations = Arena(rank.backend->allocate(footprint.activations)),
                    .cache = RankCache(*rank.backend, plan),
                    .inputs = Mirror(*rank.backend, footprint.inputs),
                    .outputs = Mirror(*rank.backend, footprint.outputs)},
             threads) {
  rank.backend->allocate_workspace(footprint.workload);
  rank.backend->synchronize();
}

Worker::Worker(const Blueprint& blueprint, Rank& rank, Memory memory, int threads)
    : blueprint_(blueprint), rank_(rank), memory_(std::move(memory)) {
  const EngineSpec& spec = blueprint.spec;
  Loader loader(*rank.backend, memory_.weights, threads);
  target_ = std::make_unique<Target>(loader, *blueprint.target_weights, spec.target, rank.shard);
  if (spec.dflash() != nullptr) {
    drafter_ = std::make_unique<DFlash>(loader, *blueprint.drafter_weights, *spec.dflash(), *target_, rank.shard,
                                        memory_.activations, memory_.inputs);
  } else if (const auto* lookup = std::get_if<PromptLookupSpec>(&spec.drafter)) {
    drafter_ = std::make_unique<PromptLookup>(*lookup);
  } else {
    drafter_ = std::make_unique<Drafter>();
  }
  rank.backend->synchronize();  // the loader's staging buffer is about to go
  take_buffers();
}

void Worker::take_buffers() {
  const size_t rows = blueprint_.max_rows;
  const size_t hidden = blueprint_.spec.target.decoder.hidden_size;
  Widths widths;
  target_->decoder.widen(widths);
  if (drafter_->decoder() != nullptr) drafter_->decoder()->widen(widths);
  const size_t logits = kMaxLogitRows * target_->head.logit_row_bytes() / sizeof(Bf16);
  Arena& arena = memory_.activations;
  activations_ = {.residual = arena.take<float>(rows * hidden),
                  .normed = arena.take<Bf16>(rows * hidden),
                  .branch = arena.take<Bf16>(rows * hidden),
                  .wide = arena.take<Bf16>(std::max(rows * widths.wide, logits)),
                  .attended = arena.take<Bf16>(rows * widths.attended),
                  .taps = arena.take<Bf16>(rows * hidden * drafter_->taps().size())};
  masks_ = arena.take<uint32_t>(size_t{kMaxLogitRows} * mask_words(blueprint_.spec.target.vocab_size));

  // The page tables and the choices come last, so that a step copies only as many of them as it has.
  const size_t sequences = blueprint_.limits.max_running;
  tokens_ = memory_.inputs.take<TokenId>(rows);
  row_starts_ = memory_.inputs.take<int32_t>(sequences + 1);
  lengths_ = memory_.inputs.take<int32_t>(sequences);
  settings_ = memory_.inputs.take<SamplingRow>(kMaxLogitRows);
  tables_ = memory_.inputs.take<int32_t>(sequences * blueprint_.layout.table_size());
  accepted_ = memory_.outputs.take<int32_t>(sequences);
  choices_ = memory_.outputs.take<Sampled>(kMaxLogitRows);
}

Workload Worker::workload() const {
  Workload workload{.sampled_rows = kMaxLogitRows, .vocab_size = blueprint_.spec.target.vocab_size};
  Pass round = pass_of(blueprint_.limits.max_running, blueprint_.limits.lookahead, true);
  round.sequences.total_rows = std::min(round.rows(), kMaxLogitRows);
  target_->decoder.describe(pass_of(1, blueprint_.limits.max_chunk, false), workload);
  target_->decoder.describe(round, workload);
  if (drafter_->decoder() != nullptr) drafter_->decoder()->describe(round, workload);
  return workload;
}

}  // namespace ampflash
