#include "models/attention.h"

#include <algorithm>

#include "kernels/hadamard.h"

namespace ampflash {
namespace {

// The order in which a query or key head's dimensions are loaded. The RoPE kernel pairs dimension j with
// j + head_dim / 2, but partial RoPE with n frequencies pairs it with j + n. So dimensions [n, 2n) are moved to the
// start of the head's second half. Reordering queries and keys alike does not change their dot products.
std::vector<Range> rope_order(const LayerSpec& spec) {
  const auto pairs = static_cast<int>(spec.rope_frequencies.size());
  const int rest = spec.head_dim / 2 - pairs;
  if (rest == 0) return {{0, spec.head_dim}};
  return {{0, pairs}, {2 * pairs, rest}, {pairs, pairs}, {2 * pairs + rest, rest}};
}

std::vector<MatrixPart> kvq_parts(const LayerSource& source, const LayerSpec& spec, const HeadShare& share) {
  const TensorNames& names = source.names();
  const int dim = spec.head_dim;
  std::vector<MatrixPart> parts;
  // For each head in `own`, appends the ranges `dims` of its outputs to `parts`. In `stored`, head h starts at output
  // h * stride.
  const auto add = [&](const StoredLinear& stored, Range own, int stride, const std::vector<Range>& dims) {
    if (dims[0].count == stride) {
      parts.push_back({stored, {own.first * stride, own.count * stride}});
      return;
    }
    for (int head = own.first; head < own.first + own.count; ++head) {
      for (const Range range : dims) parts.push_back({stored, {head * stride + range.first, range.count}});
    }
  };
  const auto stored = [&](const char* module, int outputs) {
    return source.linear(module, outputs, source.decoder.hidden_size);
  };
  if (!spec.borrows_keys()) {
    add(stored(names.k, spec.kv_heads * dim), share.kv_heads, dim, rope_order(spec));
    if (!spec.values_from_keys) add(stored(names.v, spec.kv_heads * dim), share.kv_heads, dim, {{0, dim}});
  }
  // With gated attention, q_proj has 2 * dim outputs for each head: the query, and then the output gate.
  const int stride = spec.gated_output ? 2 * dim : dim;
  const StoredLinear queries = stored(names.q, spec.heads * stride);
  add(queries, share.heads, stride, rope_order(spec));
  if (spec.gated_output) add(queries, share.heads, stride, {{dim, dim}});
  return parts;
}

// Loads the weights of the queries' or keys' RMSNorm, reordered by `rope_order`. Returns null if `module` is null.
const float* load_head_norm(const LayerSource& source, const LayerSpec& spec, const char* module) {
  if (module == nullptr) return nullptr;
  const TensorView stored = source.checkpoint.tensor(source.path(module) + ".weight", {spec.head_dim}, Content::kGains);
  std::vector<float> gains;
  for (const Range range : rope_order(spec)) {
    for (int i = 0; i < range.count; ++i)
      gains.push_back(stored.number(0, range.first + i) + source.decoder.norm_offset);
  }
  return source.loader.array(gains);
}

}  // namespace

Attention::Attention(const LayerSource& source, int cached_layer, const Attention* key_owner)
    : decoder_(source.decoder),
      spec_(*decoder_.attention_layer(source.index)),
      share_(spec_, source.shard),
      cached_layer_(key_owner != nullptr ? key_owner->cached_layer_ : cached_layer) {
  const TensorNames& names = source.names();
  const int hidden = decoder_.hidden_size;
  const int dim = spec_.head_dim;
  kvq_projection_ =
      source.loader.matrix({kvq_parts(source, spec_, share_), Join::kStacked, {0, hidden}, decoder_.float_codec});
  output_projection_ =
      source.row_parallel(source.linear(names.attention_output, hidden, spec_.heads * dim), decoder_.float_codec);
  std::vector<float> frequencies = spec_.rope_frequencies;
  frequencies.resize(dim / 2);  // pads with frequencies of 0, whose pairs RoPE does not rotate
  rope_frequencies_ = source.loader.array(frequencies);
  q_norm_ = load_head_norm(source, spec_, names.q_norm);
  // Gemma's global layers cache most of a key without the K-norm's weights, and apply those weights to the queries
  // instead (PagedCache::compact_keys). So a layer that reads another layer's keys needs that layer's weights.
  k_norm_ = key_owner != nullptr ? key_owner->k_norm_ : load_head_norm(source, spec_, names.k_norm);

  source.scratch.lease_as_one([&](Arena& arena) {
    kvq_ = arena.take<Bf16>(source.scratch.split_k_rows() * kvq_projection_.outputs);
    head_outputs_ = arena.take<Bf16>(source.scratch.max_rows() * output_projection_.inputs);
  });
}

void Attention::forward(ResidualStream& stream) const {
  const Pass& pass = stream.pass();
  const PartialSums sums = stream.project_input(kvq_, kvq_projection_);
  pass.backend().rope(rope_args(pass, sums));
  attend(pass);
  const int width = output_projection_.inputs;
  if (hadamard_values(pass.cache.layer(cached_layer_)))
    pass.backend().for_cells(pass.rows(), width / kHadamardDims, HadamardRows{head_outputs_, width});
  if (spec_.gated_output) {
    pass.backend().for_cells(pass.rows(), width / GateHeads::kDims,
                             GateHeads{head_outputs_, width, kvq_ + kv_width() + width, kvq_projection_.outputs, sums});
  }
  stream.write_branch(head_outputs_, output_projection_);
}

void Attention::cache_context(const Pass& pass) const {
  const MicroBatch batch(pass, decoder_.hidden_size);
  const PartialSums sums = batch.split_k_matmul(kvq_, batch.normed(), kvq_projection_.first_outputs(kv_width()));
  RopeArgs args = rope_args(pass, sums);
  args.heads = 0;
  args.row_stride = kv_width();
  pass.backend().rope(args);
}

void Attention::attend(const Pass& pass) const {
  AttentionArgs args{.q = kvq_ + kv_width(),
                     .out = head_outputs_,
                     .q_row_stride = kvq_projection_.outputs,
                     .q_head_stride = spec_.head_dim,
                     .out_row_stride = output_projection_.inputs,
                     .out_head_stride = spec_.head_dim,
                     .cache = pass.cache.layer(cached_layer_),
                     .sequences = pass.sequences,
                     .heads = share_.heads.count,
                     .kv_heads = share_.kv_heads.count,
                     .head_dim = spec_.head_dim,
                     .scale = spec_.score_scale,
                     .window_left = spec_.window - 1,
                     .window_right = spec_.causal ? 0 : -1,
                     .row_invariant = pass.row_invariant,
                     .spans = spec_.cache_kind() == CacheKind::kWindow ? pass.spans : nullptr,
                     .ancestors = pass.ancestors,
                     .shortcuts = pass.shortcuts.attention};
  // Computing Q.K in int8 needs integer keys, and even a quantized KV cache may keep some layers in 16 bits.
  args.shortcuts.int8_scores &= has_integer_codes(args.cache.codec);
  if (pass.cached_lengths != nullptr) {
    // A drafter that attends to the target's cache writes no keys, so its queries are placed at the last cached
    // position, one before their true position. Shorten the window by one, so that it still starts at the same key.
    args.sequences.lengths = pass.cached_lengths;
    args.window_left = std::max(-1, args.window_left - 1);
  }
  pass.backend().attention(args);
}

void Attention::list_path_commits(const KvCache& cache, std::vector<CachePlane>& planes) const {
  if (spec_.borrows_keys()) return;
  const PagedCache paged = cache.layer(cached_layer_);
  const auto add = [&](const auto& tensor, int words, int word_elements) {
    planes.push_back({reinterpret_cast<uint32_t*>(tensor.data), tensor.page_stride / word_elements,
                      tensor.token_stride / word_elements, tensor.head_stride / word_elements, share_.kv_heads.count,
                      words, paged.table});
  };
  const auto add_with_scales = [&](const PagedTensor& tensor, const PagedScales& scales, int dims) {
    add(tensor, head_bytes(paged.codec, dims) / 4, 4 / element_bytes(paged.codec));
    if (is_scaled(paged.codec)) add(scales, scale_words(paged.codec, dims), 1);
  };
  add_with_scales(paged.k, paged.k_scales, paged.compact_keys ? kCompactKeyDims : spec_.head_dim);
  add_with_scales(paged.v, paged.v_scales, spec_.head_dim);
}

RopeArgs Attention::rope_args(const Pass& pass, PartialSums sums) const {
  return {.q = kvq_ + kv_width(),
          .k = kvq_,
          .v = spec_.values_from_keys ? kvq_ : kvq_ + kv_width() / 2,
          .row_stride = kvq_projection_.outputs,
          .heads = share_.heads.count,
          .kv_heads = spec_.borrows_keys() || pass.keys_are_cached ? 0 : share_.kv_heads.count,
          .head_dim = spec_.head_dim,
          .q_norm = q_norm_,
          .k_norm = k_norm_,
          .normalise_values = decoder_.traits().normalises_values,
          .epsilon = decoder_.norm_epsilon,
          .frequencies = rope_frequencies_,
          .magnitude = spec_.rope_magnitude,
          .cache = pass.cache.layer(cached_layer_),
          .sequences = pass.sequences,
          .ancestors = pass.ancestors,
          .partial_sums = sums,
          .positions = decoder_.traits().multimodal_rope ? pass.rope_positions : RopePositions{}};
}

}  // namespace ampflash
