// Small elementwise operations, each written once for the CPU and the GPU as a functor of (row, column).
// Backend::for_cells calls the functor for every pair in a 2-D range, in any order or in parallel.
#pragma once

#include <variant>

#include "kernels/bridge_cells.h"
#include "kernels/draft_cells.h"
#include "kernels/hadamard.h"
#include "kernels/layer_cells.h"
#include "kernels/mtp_cells.h"
#include "kernels/patch_cells.h"
#include "kernels/shortlists.h"
#include "kernels/token_ranks.h"

namespace ampflash {

using CellTask =
    std::variant<MergeShortlists, ScaleRows, GatherRows, ClampRows, MixLayerInputs, GateLayerInputs, GateHeads,
                 ConvolveBlocks, CutPatches, InterpolatePositions, BiasAndRopePatches, AddBias, HadamardRows,
                 StoreStates, RecallStates, AddLogits, RankClusters, DemoteTokens, ExtendChains, MergeCandidates,
                 LookUpCandidates, ScoreSuccessors, SelectCandidates, LookUpCodes, PassMessages, SendMessages,
                 ScoreAfterSenders, FillLogits, PairKeptTokens, OpenMtpStep, JoinMtpPairs, TakeBeamRows, PickLogits>;

}  // namespace ampflash
