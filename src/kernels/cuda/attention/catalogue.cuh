// The attention kernel's compiled tile configurations, and the choice among them. A head size that has no configuration
// uses the next larger one.
#pragma once

#include "kernels/cuda/attention/kernel.cuh"

namespace ampflash::cuda::flash {

template <Element kCached>
struct Tilings {
  // An 8-bit cache's tiles are half the size, so two pipeline stages fit where a 16-bit cache has one.
  static constexpr int kStages = is_scaled(kCached) ? 2 : 1;

  static constexpr Tiling k64{.head_dim = 64, .row_groups = 4, .stages = 3, .resident_blocks = 3};
  static constexpr Tiling k128{
      .head_dim = 128, .row_groups = 4, .stages = 2, .resident_blocks = 3, .holds_masks = true};
  static constexpr Tiling k128Wide{
      .head_dim = 128, .row_tiles = 2, .row_groups = 4, .stages = 2, .resident_blocks = 2, .parks_scores = true};
  // For at most 32 query vectors a KV head, as when a sliding layer verifies 16 rows with 2 query heads a KV head. At
  // 16 vectors a warp, that is work for only two warps. Halving the head's dimensions (`slices`) makes it four, one for
  // each of an SM's tensor cores.
  static constexpr Tiling k256Narrow{
      .head_dim = 256, .slices = 2, .row_groups = 2, .stages = kStages, .resident_blocks = 2, .can_merge = true};
  static constexpr Tiling k256Wide{.head_dim = 256,
                                   .slices = 2,
                                   .row_tiles = 2,
                                   .row_groups = 2,
                                   .stages = kStages,
                                   .resident_blocks = 2,
                                   .parks_scores = true};
  static constexpr Tiling k512{.head_dim = 512, .slices = 4, .row_tiles = 2, .row_groups = 2, .stages = kStages};
  static constexpr Tiling k512Compact{
      .head_dim = 512, .slices = 4, .row_tiles = 2, .row_groups = 2, .stages = kStages, .compact_keys = true};
};

template <Element kCached, AttentionShortcuts kShortcuts>
Kernel largest_head_kernel(const AttentionArgs& args) {
  return args.cache.compact_keys ? kernel_for<Tilings<kCached>::k512Compact, kCached, kShortcuts>()
                                 : kernel_for<Tilings<kCached>::k512, kCached, kShortcuts>();
}

template <Element kCached>
Kernel int8_scores_kernel(const AttentionArgs& args) {
  if (args.cache.compact_keys) return specialized_kernel(args);
  return args.shortcuts.fp16_value_sums
             ? kernel_for<Tilings<kCached>::k512, kCached, AttentionShortcuts{true, true}>()
             : kernel_for<Tilings<kCached>::k512, kCached, AttentionShortcuts{.int8_scores = true}>();
}

template <Element kCached>
Kernel choose_kernel(const AttentionArgs& args, int pairs) {
  using T = Tilings<kCached>;
  // Each key must fill at least one 128-byte row of shared memory, so a quantized cache cannot use the tiling k64.
  if constexpr (!is_scaled(kCached)) {
    if (args.head_dim <= 64) return kernel_for<T::k64, kCached>();
    if (args.head_dim <= 128 && pairs > 128) return kernel_for<T::k128Wide, kCached>();
  }
  // With a 4-bit cache, Q.K is always in int8: rounding the queries adds next to nothing to the cache's own error.
  constexpr AttentionShortcuts kAlways{.int8_scores = kCached == Element::kInt4};
  if constexpr (kCached == Element::kInt4) {
    // Every query tile expands the 4-bit keys to int8 anew, so k128Wide's larger query tiles save work. It therefore
    // pays off from 65 query vectors a KV head (`pairs`), where a 16-bit cache needs 129.
    if (args.head_dim <= 128 && pairs > 64) return kernel_for<T::k128Wide, kCached, kAlways>();
  }
  if (args.head_dim <= 128) return kernel_for<T::k128, kCached, kAlways>();
  if (args.head_dim <= 256)
    return pairs > 32 ? kernel_for<T::k256Wide, kCached, kAlways>() : kernel_for<T::k256Narrow, kCached, kAlways>();
  if constexpr (kCached == Element::kInt4) {
    return int8_scores_kernel<kCached>(args);
  } else {
    if constexpr (kCached == Element::kInt8) {
      if (args.shortcuts.int8_scores) return int8_scores_kernel<kCached>(args);
    }
    return args.shortcuts.fp16_value_sums
               ? largest_head_kernel<kCached, AttentionShortcuts{.fp16_value_sums = true}>(args)
               : largest_head_kernel<kCached, AttentionShortcuts{}>(args);
  }
}

}  // namespace ampflash::cuda::flash
