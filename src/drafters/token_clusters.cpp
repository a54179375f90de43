#include "drafters/token_clusters.h"

#include "core/errors.h"
#include "drafters/assistant.h"

namespace ampflash {
namespace {

// Returns the cluster of each token in this rank's shard of the vocabulary. The checkpoint's `token_ordering` lists the
// tokens of cluster 0, then those of cluster 1, and so on; all clusters have the same size.
std::vector<int32_t> read_clusters(const Checkpoint& checkpoint, int clusters, const TokenTable& head, Shard shard) {
  const TensorView ordering = checkpoint.tensor("masked_embedding.token_ordering", {head.size()}, Content::kIndices);
  std::vector<int32_t> cluster_of_token(head.shard_size());
  for (int index = 0; index < head.size(); ++index) {
    const int64_t token = ordering.index(index);
    if (token < 0 || token >= head.size()) {
      throw Error(concat(checkpoint.source(), ": token_ordering names token ", token, ", outside the vocabulary of ",
                         head.size(), "; download the drafter again"));
    }
    if (token / head.shard_size() != shard.index) continue;
    cluster_of_token[token % head.shard_size()] = index / (head.size() / clusters);
  }
  return cluster_of_token;
}

}  // namespace

TokenClusters::TokenClusters(const ModelSource& source, const AssistantSpec& spec, const TokenTable& head)
    : spec_(spec),
      shard_size_(head.shard_size()),
      centroids_(source.replicated(
          {source.checkpoint, "masked_embedding.centroids", spec.clusters, spec.decoder.hidden_size})),
      cluster_of_token_(source.loader.array(read_clusters(source.checkpoint, spec.clusters, head, source.shard))),
      scores_(source.scratch.take<float>(size_t{kMaxLogitRows} * spec.clusters)),
      places_(source.scratch.take<int32_t>(size_t{kMaxLogitRows} * spec.clusters)) {}

void TokenClusters::restrict(const Pass& step, float* logits) const {
  Backend& backend = step.backend();
  backend.linear({.out = scores_,
                  .out_stride = spec_.clusters,
                  .x = step.activations.normed,
                  .x_stride = centroids_.inputs,
                  .rows = step.rows(),
                  .weights = centroids_,
                  .epilogue = Epilogue::kFloat,
                  .row_invariant = true});
  backend.for_cells(step.rows(), spec_.clusters, RankClusters{places_, scores_, spec_.clusters});
  backend.for_cells(step.rows(), shard_size_,
                    DemoteTokens{logits, shard_size_, cluster_of_token_, places_, spec_.clusters, spec_.kept_clusters});
}

}  // namespace ampflash
