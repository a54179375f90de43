#include <algorithm>

#include "kernels/cuda/delta_net/workspace.h"
#include "kernels/cuda/operations.h"

namespace ampflash {

size_t delta_net_workspace_bytes(DeltaNetShape shape, int max_rows, int max_prompts) {
  using namespace cuda::delta;
  const int chunks = max_rows / kChunk + std::min(max_prompts, kSequencesAtOnce) * extra_chunks(kMaxLoggedTokens);
  return std::max(chunks * chunk_bytes(shape),
                  sizeof(UnscaledOutput) * std::min(max_rows, kMaxLogitRows) * shape.value_heads);
}

void cuda::delta_net(const DeltaNetArgs& args, const Queue& queue) {
  (args.row_invariant ? delta::run_round : delta::run_prefill)(args, queue);
}

}  // namespace ampflash
