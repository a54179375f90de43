// Small elementwise operations, each written once for all back ends as a functor of (row, column). Each such pair is a
// cell. A call writes only its own cell's outputs, so the cells may run in any order or in parallel.
#pragma once

#include <variant>

#include "kernels/draft_cells.h"
#include "kernels/hadamard.h"
#include "kernels/layer_cells.h"
#include "kernels/shortlists.h"
#include "kernels/token_ranks.h"

namespace ampflash {

using CellTask =
    std::variant<MergeShortlists, ScaleRows, GatherRows, ClampRows, MixLayerInputs, GateLayerInputs, ConvolveBlocks,
                 HadamardRows, StoreStates, RecallStates, AddLogits, RankClusters, DemoteTokens, ExtendChains,
                 MergeCandidates, ScoreSuccessors, SelectCandidates, PickLogits>;

}  // namespace ampflash
