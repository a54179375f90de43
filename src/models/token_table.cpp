#include "models/token_table.h"

#include "core/errors.h"

namespace ampflash {

TokenTable::TokenTable(const ModelSource& source, const StoredLinear& stored, Codec float_codec, bool in_halves)
    : stored_(stored),
      size_(stored.outputs()),
      ranks_(source.shard.count),
      tokens_(share_of(round_up(size_, ranks_ * kStripOutputs), source.shard)) {
  if (size_ > kMaxVocabSize) {
    throw Error(
        concat(stored.checkpoint().source(), " has ", size_, " tokens; at most ", kMaxVocabSize, " are supported"));
  }
  in_halves &= !stored.is_quantized();
  matrix_ = source.loader.matrix(
      in_halves ? MatrixRecipe::coarse_half(stored, tokens_)
                : MatrixRecipe({{stored, tokens_}}, Join::kStacked, {0, stored.inputs()}, float_codec));
  if (in_halves) remainders_ = source.loader.remainders(stored, tokens_);
}

StoredLinear TokenTable::require_floats(const StoredLinear& stored) {
  if (stored.quantized() == nullptr) return stored;
  throw Error(concat(stored.checkpoint().source(), ": ", stored.module(),
                     " is quantized, which is not supported; use a checkpoint whose embedding is in 16 bits"));
}

void TokenTable::embed(const Pass& pass, const TokenId* tokens) const {
  embed_own(pass, tokens, pass.activations.branch);
  pass.all_reduce_branch(matrix_.inputs);
}

void TokenTable::embed_own(const Pass& pass, const TokenId* tokens, Bf16* out) const {
  if (pass.stored_tokens != nullptr) {
    embed_stored(pass, out);
    return;
  }
  pass.backend().embed({out, tokens, pass.rows(), matrix_, tokens_.first, remainders_});
}

void TokenTable::embed_stored(const Pass& pass, Bf16* out) const {
  const int pairs = matrix_.inputs / 2;
  std::vector<uint32_t> rows(size_t{1} * pass.rows() * pairs);
  read_checkpoints({&stored_.checkpoint()}, [&] {
    for (int64_t row = 0; row < pass.rows(); ++row) {
      const TokenId token = pass.stored_tokens[row];
      if (token >= tokens_.first && token < tokens_.first + tokens_in(pass.rank.shard.index))
        stored_.copy_bf16({token, 1, 0, pairs}, &rows[row * pairs], 1, 0);
    }
  });
  pass.backend().copy(out, rows.data(), rows.size() * sizeof(uint32_t));
}

void TokenTable::sample(const Pass& pass, int first_row, SampleArgs request, bool gathers_logits) const {
  request = for_shard(pass, request);
  project(pass, pass.activations.normed + int64_t{first_row} * matrix_.inputs, request.rows,
          request.logit(0, tokens_.first), request.settings, request.cap / request.scale);
  sample_projected(pass, request, gathers_logits);
}

void TokenTable::sample_as_stored(const Pass& pass, SampleArgs request) const {
  // A table that is quantized in the checkpoint is not rounded again at load, so `matrix_` has the stored weights.
  if (stored_.is_quantized()) {
    sample(pass, 0, request, true);
    return;
  }
  request = for_shard(pass, request);
  const MatrixRecipe recipe({{stored_, tokens_}}, Join::kStacked, {0, matrix_.inputs});
  Matrix part = recipe.shape();
  auto* on_device = reinterpret_cast<std::byte*>(pass.activations.residual);
  const size_t room = sizeof(float) * kStripOutputs * matrix_.inputs;
  if (part.strip_bytes() > room) throw Error("the hidden size is too small to check the rounded LM head");
  part.tiles = on_device;
  const auto part_strips = static_cast<int>(room / part.strip_bytes());
  // The card has room for only `part_strips` strips (kStripOutputs tokens' weights each) at a time. The host repacks 16
  // times as many at once, to keep its threads busy.
  const int batch_strips = 16 * part_strips;
  std::vector<std::byte> tiles(batch_strips * part.strip_bytes());
  ThreadPool threads(std::max(1, available_cores() / ranks_));
  for (int first = 0; first < recipe.shape().strips(); first += batch_strips) {
    const int count = std::min(batch_strips, recipe.shape().strips() - first);
    read_checkpoints({&stored_.checkpoint()}, [&] {
      threads.for_each(int64_t{count} * part.steps(), [&](int64_t index) {
        recipe.pack_tile(first + static_cast<int>(index / part.steps()), static_cast<int>(index % part.steps()),
                         &tiles[index * part.format.tile_bytes()]);
      });
    });
    for (int strip = 0; strip < count; strip += part_strips) {
      part.outputs = std::min(part_strips, count - strip) * kStripOutputs;
      pass.backend().copy(on_device, &tiles[strip * part.strip_bytes()], part.bytes());
      multiply(pass, pass.activations.normed, request.rows, part,
               request.logit(0, tokens_.first + (first + strip) * kStripOutputs));
    }
  }
  sample_projected(pass, request, true);
}

SampleArgs TokenTable::for_shard(const Pass& pass, SampleArgs request) const {
  request.shard_size = tokens_.count;
  request.vocab_size = size_;
  request.shard = pass.rank.shard.index;
  return request;
}

void TokenTable::sample_projected(const Pass& pass, const SampleArgs& request, bool gathers_logits) const {
  if (gathers_logits) pass.rank.collective->all_gather(request.logits, sizeof(float) * request.rows * tokens_.count);
  pass.backend().sample(request);
  if (request.shortlists == nullptr) return;
  pass.rank.collective->all_gather(request.shortlists, sizeof(Shortlist) * request.rows);
  pass.backend().for_cells(request.rows, 1, MergeShortlists{request, ranks_});
}

std::vector<float> TokenTable::read_logits(Backend& backend, float* logits, int row, int rows) const {
  const SampleArgs layout{.logits = logits, .shard_size = tokens_.count, .rows = rows};
  std::vector<float> found(size_);
  for (int shard = 0; shard < ceil_div(size_, shard_size()); ++shard) {
    const TokenId first = shard * shard_size();
    backend.copy(&found[first], layout.logit(row, first), tokens_in(shard) * sizeof(float));
  }
  backend.synchronize();
  return found;
}

void TokenTable::sample_shards(const Pass& pass, SampleArgs request) const {
  Sampled* all = request.out;
  request.out += pass.rank.shard.index * request.rows;
  request.shard_size = tokens_.count;
  request.vocab_size = tokens_in(pass.rank.shard.index);
  if (request.vocab_size > 0) pass.backend().sample(request);
  pass.rank.collective->all_gather(all, sizeof(Sampled) * request.rows);
}

void TokenTable::project(const Pass& pass, const Bf16* x, int rows, float* logits, const SamplingRow* settings,
                         float cap) const {
  multiply(pass, x, rows, matrix_, logits);
  if (!is_in_halves()) return;
  pass.backend().refine_logits(
      {logits, x, rows, matrix_, remainders_, tokens_in(pass.rank.shard.index), settings, cap});
}

void TokenTable::project_except(const Pass& pass, Range skipped, float* logits) const {
  // Not -infinity, so that a vocabulary shard whose tokens are all skipped still has a finite log-sum-exp.
  constexpr float kSkippedLogit = -1000;
  const auto [first, count] = own_part(skipped);
  const auto project_range = [&](int begin, int end) {
    Matrix part = matrix_.first_outputs(end - begin);
    part.tiles = matrix_.tile(begin / kStripOutputs, 0);
    if (begin < end) multiply(pass, pass.activations.normed, pass.rows(), part, logits + begin);
  };
  project_range(0, first);
  project_range(first + count, tokens_.count);
  if (count > 0) pass.backend().for_cells(pass.rows(), count, FillLogits{logits + first, tokens_.count, kSkippedLogit});
}

Range TokenTable::own_part(Range tokens) const {
  const int first = std::clamp(tokens.first - tokens_.first, 0, tokens_.count);
  return {first, std::clamp(tokens.first + tokens.count - tokens_.first, first, tokens_.count) - first};
}

void TokenTable::multiply(const Pass& pass, const Bf16* x, int rows, const Matrix& weights, float* logits) const {
  pass.backend().linear({.out = logits,
                         .out_stride = tokens_.count,
                         .x = x,
                         .x_stride = weights.inputs,
                         .rows = rows,
                         .weights = weights,
                         .epilogue = Epilogue::kFloat,
                         .row_invariant = true});
}

}  // namespace ampflash
