// Every tiling that is built, and which one serves a call. A head size between two entries runs in the larger.
#pragma once

#include "kernels/cuda/attention/kernel.cuh"

namespace ampflash::cuda::flash {

// The tilings of a cache with 1 or 2 bytes an element. Half the bytes leave room for twice the stages.
template <int kBytes>
struct Tilings {
  static constexpr int kStages = 2 / kBytes;
  // Narrow tilings are for a few rows, where memory is the bound; wide ones for prefill.
  static constexpr Tiling k64{
      .head_dim = 64, .slices = 1, .row_tiles = 1, .row_groups = 4, .stages = 3, .resident_blocks = 3};
  static constexpr Tiling k128Narrow{
      .head_dim = 128, .slices = 1, .row_tiles = 1, .row_groups = 4, .stages = 2, .resident_blocks = 2};
  static constexpr Tiling k128Wide{.head_dim = 128, .slices = 1, .row_tiles = 1, .row_groups = 8, .stages = 3};
  static constexpr Tiling k256Narrow{
      .head_dim = 256, .slices = 2, .row_tiles = 1, .row_groups = 2, .stages = kStages, .resident_blocks = 2};
  static constexpr Tiling k256Wide{.head_dim = 256, .slices = 2, .row_tiles = 2, .row_groups = 4, .stages = 2};
  static constexpr Tiling k512{.head_dim = 512, .slices = 4, .row_tiles = 2, .row_groups = 2, .stages = kStages};
  static constexpr Tiling k512Compact{
      .head_dim = 512, .slices = 4, .row_tiles = 2, .row_groups = 2, .stages = kStages, .compact_keys = true};
};

template <Element kCached>
using TilingsFor = Tilings<kCached == Element::kInt8 || kCached == Element::kFp8 ? 1 : 2>;

template <Element kCached, AttentionShortcuts kShortcuts>
Kernel largest_head_kernel(const AttentionArgs& args) {
  return args.cache.compact_keys ? kernel_for<TilingsFor<kCached>::k512Compact, kCached, kShortcuts>()
                                 : kernel_for<TilingsFor<kCached>::k512, kCached, kShortcuts>();
}

template <Element kCached>
Kernel choose_kernel(const AttentionArgs& args, int pairs) {
  using T = TilingsFor<kCached>;
  if constexpr (kCached == Element::kBf16 || kCached == Element::kFp16) {
    if (args.head_dim <= 64) return kernel_for<T::k64, kCached>();
    if (args.head_dim <= 128 && pairs > 128) return kernel_for<T::k128Wide, kCached>();
  }
  if (args.head_dim <= 128) return kernel_for<T::k128Narrow, kCached>();
  if (args.head_dim <= 256)
    return pairs > 64 ? kernel_for<T::k256Wide, kCached>() : kernel_for<T::k256Narrow, kCached>();
  const auto [fp16_sums, int8_scores] = args.shortcuts;
  if constexpr (kCached == Element::kInt8) {
    if (int8_scores && fp16_sums) return largest_head_kernel<kCached, AttentionShortcuts{true, true}>(args);
    if (int8_scores) return largest_head_kernel<kCached, AttentionShortcuts{.int8_scores = true}>(args);
  }
  if (fp16_sums) return largest_head_kernel<kCached, AttentionShortcuts{.fp16_value_sums = true}>(args);
  return largest_head_kernel<kCached, AttentionShortcuts{}>(args);
}

}  // namespace ampflash::cuda::flash
