#include <algorithm>

#include "kernels/cpu/operations.h"

namespace ampflash::cpu {

void rank_tokens(const RankArgs& args, ThreadPool& threads) {
  const TokenRange tokens = args.own_tokens();
  threads.for_each(args.sampled.rows, [&](int64_t index) {
    const auto row = static_cast<int>(index);
    const float* logits = args.sampled.logit(row, tokens.first);
    const auto reaches = [picked = args.picked_logit(row)](float logit) { return logit >= picked; };
    args.own(row).count = static_cast<int32_t>(std::count_if(logits, logits + (tokens.end - tokens.first), reaches));
  });
}

}  // namespace ampflash::cpu
