// The attention masks of a block's (query row, head) pairs. Each is computed once, by one thread, and read only for key
// tiles that are partly masked.
#pragma once

#include "kernels/cuda/attention/config.cuh"
#include "kernels/cuda/attention/work.cuh"

namespace ampflash::cuda::flash {

template <typename C>
class Masks {
 public:
  using Shared = RowMask[C::kHoldsMasks ? 1 : C::kPairs];

  // Starts loading the draft-tree mask (AttentionArgs::ancestors) of this thread's row. The value is first used in
  // work_out(), so the code in between overlaps the load.
  __device__ Masks(const Launch& launch, Seat<C> seat, const QueryTile& tile, Shared& shared)
      : seat_(seat),
        shared_(shared),
        row_(tile.mask_row(launch, own_pair())),
        ancestors_(row_ancestors(launch.args, tile.extent, row_)) {}

  // Computes and stores the masks. A block-wide barrier must come between this and of().
  __device__ void work_out(const Launch& launch, const QueryTile& tile) {
    static_assert(C::kPairs <= C::kThreads);
    if constexpr (C::kHoldsMasks) {
      held_ = row_mask(launch.args, tile.extent, row_, ancestors_);
    } else if (own_pair() < C::kPairs) {
      shared_[own_pair()] = row_mask(launch.args, tile.extent, row_, ancestors_);
    }
  }

  // The mask of this thread's query in `octet`, a group of 8 queries. The whole warp must call it.
  [[nodiscard]] __device__ RowMask of(int octet) const {
    const int pair = Seat<C>{}.pair(octet);
    if constexpr (C::kHoldsMasks) {
      const auto fetch = [&](auto word) { return __shfl_sync(kAllLanes, word, pair, C::kGroupPairs); };
      return {fetch(held_.begin), fetch(held_.end), fetch(held_.holes)};
    } else {
      return shared_[pair];
    }
  }

 private:
  [[nodiscard]] __device__ int own_pair() const {
    if constexpr (C::kHoldsMasks) return seat_.row_group() * C::kGroupPairs + lane() % C::kGroupPairs;
    return static_cast<int>(threadIdx.x);
  }

  Seat<C> seat_;
  Shared& shared_;
  int row_;
  uint32_t ancestors_;
  RowMask held_{};
};

}  // namespace ampflash::cuda::flash
