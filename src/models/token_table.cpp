#include "models/token_table.h"

#include "core/errors.h"

namespace ampflash {

TokenTable::TokenTable(const ModelSource& source, const StoredLinear& stored, Codec float_codec, bool in_halves)
    : size_(stored.outputs()),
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
  if (!stored.is_quantized()) return stored;
  throw Error(concat(stored.checkpoint().source(), ": ", stored.module(),
                     " is quantized, which is not supported; use a checkpoint whose embedding is in 16 bits"));
}

void TokenTable::embed(const Pass& pass, const TokenId* tokens) const {
  embed_own(pass, tokens, pass.activations.branch);
  pass.all_reduce_branch(matrix_.inputs);
}

void TokenTable::embed_own(const Pass& pass, const TokenId* tokens, Bf16* out) const {
  pass.backend().embed({out, tokens, pass.rows(), matrix_, tokens_.first, remainders_});
}

void TokenTable::sample(const Pass& pass, int first_row, SampleArgs request, bool gathers_logits) const {
  request.shard_size = tokens_.count;
  request.vocab_size = size_;
  request.shard = pass.rank.shard.index;
  project(pass, pass.activations.normed + int64_t{first_row} * matrix_.inputs, request.rows,
          request.logit(0, tokens_.first), request.settings, request.cap / request.scale);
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
  pass.backend().linear({.out = logits,
                         .out_stride = tokens_.count,
                         .x = x,
                         .x_stride = matrix_.inputs,
                         .rows = rows,
                         .weights = matrix_,
                         .epilogue = Epilogue::kFloat,
                         .row_invariant = true});
  if (!is_in_halves()) return;
  pass.backend().refine_logits(
      {logits, x, rows, matrix_, remainders_, tokens_in(pass.rank.shard.index), settings, cap});
}

}  // namespace ampflash
