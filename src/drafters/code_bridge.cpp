#include "drafters/code_bridge.h"

#include <algorithm>

#include "drafters/dflash.h"

namespace ampflash {
namespace {

std::string in_bridge(const std::string& name) { return "selected_prefix_bridge." + name; }

std::vector<Matrix> load_for_each_layer(const ModelSource& source, const DFlashSpec& spec, const char* name,
                                        int outputs, int inputs) {
  std::vector<Matrix> matrices(spec.decoder.layers.size());
  for (int layer = 0; Matrix& matrix : matrices) {
    const StoredLinear stored(source.checkpoint, in_bridge(concat(name, ".", layer++)), outputs, inputs);
    matrix = source.replicated(stored, spec.lookup_codec());
  }
  return matrices;
}

Matrix load_projection(const ModelSource& source, const DFlashSpec& spec) {
  const auto part = [&](const char* name) {
    return MatrixPart{{source.checkpoint, in_bridge(name), spec.bridge_rank, spec.code_size}, {0, spec.bridge_rank}};
  };
  return source.loader.matrix({{part("gate"), part("predecessor_gate"), part("prev")},
                               Join::kStacked,
                               {0, spec.code_size},
                               spec.lookup_codec()});
}

}  // namespace

CodeBridge::CodeBridge(const ModelSource& source, const DFlashSpec& spec, int vocab_size)
    : spec_(spec),
      reads_(load_for_each_layer(source, spec, "read", spec.code_size, spec.decoder.hidden_size)),
      writes_(load_for_each_layer(source, spec, "write", spec.decoder.hidden_size, spec.bridge_rank)),
      projection_(load_projection(source, spec)),
      gate_{source.loader.gains(source.checkpoint, in_bridge("gate_bias"), spec.bridge_rank), spec.bridge_rank},
      codebook_(load_codebook(source, in_bridge("codebook"), vocab_size, spec.code_size, spec.lookup_codec())),
      ones_(source.loader.array(std::vector(std::max(spec.decoder.hidden_size, spec.code_size), 1.0F))),
      final_norm_(source.loader.gains(source.checkpoint, "norm.weight", spec.decoder.hidden_size)),
      search_(source.scratch, spec.selector_top_k, source.shard.count),
      raw_codes_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * spec.code_size)),
      unused_residual_(source.scratch.take<float>(size_t{kMaxLogitRows} * spec.code_size)),
      codes_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * spec.code_size)),
      projected_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * projection_.outputs)),
      messages_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * spec.bridge_rank)),
      last_states_(source.scratch.take<Bf16>(size_t{kMaxLogitRows} * spec.decoder.hidden_size)) {
  source.scratch.lease_as_one([&](Arena& arena) { senders_ = take_sender_buffers(arena); });
}

CodeBridge::SenderBuffers CodeBridge::take_sender_buffers(Arena& arena) const {
  const size_t rows = size_t{kMaxLogitRows} * spec_.selector_top_k;
  return {.codes = arena.take<Bf16>(rows * spec_.code_size),
          .projected = arena.take<Bf16>(rows * projection_.outputs),
          .messages = arena.take<Bf16>(rows * spec_.bridge_rank),
          .updates = arena.take<Bf16>(rows * spec_.decoder.hidden_size),
          .head_rows = arena.take<Bf16>(rows * spec_.decoder.hidden_size),
          .parts = arena.take<ScoreAfterSenders::Sums>(rows * spec_.selector_top_k * ScoreAfterSenders::kParts)};
}

void CodeBridge::run_layers(const Pass& blocks, const RoundStart& start, const Proposals& of_blocks,
                            const Decoder& decoder, float embedding_scale) const {
  ResidualStream stream(blocks, spec_.decoder.hidden_size, spec_.decoder.norm_epsilon);
  stream.start(embedding_scale);
  for (size_t layer = 0; layer < reads_.size(); ++layer) {
    decoder.layers()[layer].forward(stream);
    stream.normalize(ones_);
    stream.for_each_micro_batch(
        [&](MicroBatch& batch) { pass_messages(batch, blocks, {codes_, codebook_, start, of_blocks}, layer); });
    stream.add_branch(nullptr);
  }
  stream.normalize(final_norm_);
  stream.flush();
}

// A DFlash pass is never split into micro-batches, so `batch` has all rows of `blocks`.
void CodeBridge::pass_messages(MicroBatch& batch, const Pass& blocks, const LookUpCodes& anchors, size_t layer) const {
  constexpr float kTinyEpsilon = 1e-12F;  // so that the RMSNorm scales even a tiny code to an RMS of 1
  Backend& backend = blocks.backend();
  const int rows = blocks.rows();
  const int width = spec_.decoder.hidden_size;
  bf16_matmul(backend, raw_codes_, batch.normed(), rows, reads_[layer]);
  if (layer + 1 == reads_.size()) backend.for_cells(rows, width, ScaleRows{last_states_, width, batch.normed(), width});
  backend.add_norm({.normed = codes_,
                    .residual = unused_residual_,
                    .branch = raw_codes_,
                    .rows = rows,
                    .width = spec_.code_size,
                    .starts_stream = true,
                    .next_norm = ones_,
                    .epsilon = kTinyEpsilon});
  backend.for_cells(blocks.sequences.count, spec_.code_size, anchors);
  bf16_matmul(backend, projected_, codes_, rows, projection_);
  backend.for_cells(rows, spec_.bridge_rank,
                    PassMessages{messages_, projected_, gate_, anchors.blocks.block_rows, blocks.activations.residual,
                                 batch.normed(), width});
  bf16_matmul(backend, batch.branch(), messages_, rows, writes_[layer]);
}

void CodeBridge::rescore(const Pass& blocks, const RoundStart& start, const TokenTable& head,
                         const Proposals& of_blocks, const Proposals& proposals) const {
  Backend& backend = blocks.backend();
  const CandidateTable& table = search_.table();
  const int senders = start.sequences * of_blocks.depth * table.count;
  search_.choose_candidates(blocks, of_blocks);
  backend.for_cells(senders, spec_.code_size, LookUpCodes{senders_.codes, codebook_, start, of_blocks, table});
  bf16_matmul(backend, senders_.projected, senders_.codes, senders, projection_);
  backend.for_cells(senders, spec_.bridge_rank,
                    SendMessages{senders_.messages, projected_, senders_.projected, gate_, of_blocks, table.count});
  bf16_matmul(backend, senders_.updates, senders_.messages, senders, writes_.back());
  Pass candidates = blocks;
  candidates.sequences.total_rows = senders;
  head.embed_own(candidates, table.tokens, senders_.head_rows);

  // Each rank holds only its vocabulary shard's rows of the LM head, and gives all other candidates a score of 0. So
  // the full scores are the sum of the ranks' tables.
  const int size = senders * table.count;
  const Shard shard = blocks.rank.shard;
  ScoreAfterSenders score{.scores = table.scores + int64_t{shard.index} * size,
                          .parts = senders_.parts,
                          .states = last_states_,
                          .updates = senders_.updates,
                          .head_rows = senders_.head_rows,
                          .gains = final_norm_,
                          .width = spec_.decoder.hidden_size,
                          .blocks = of_blocks,
                          .count = table.count};
  backend.for_cells(senders, table.count * ScoreAfterSenders::kParts, score);
  score.stage = ScoreAfterSenders::Stage::kFinish;
  backend.for_cells(senders, table.count, score);
  blocks.rank.collective->all_gather(table.scores, size * sizeof(float));
  for (int64_t rank = 1; rank < shard.count; ++rank)
    backend.for_cells(1, size, AddLogits{.logits = table.scores, .others = table.scores + rank * size});
  search_.search(blocks, start, of_blocks, proposals);
}

size_t CodeBridge::round_bytes() const {
  return reads_.size() * (reads_[0].bytes() + projection_.bytes() + writes_[0].bytes());
}

}  // namespace ampflash
