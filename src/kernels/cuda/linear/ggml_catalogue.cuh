// The GEMM kernels that are compiled for ggml's block types, and the choice among them.
#pragma once

#include "kernels/cuda/linear/catalogue.cuh"

namespace ampflash::cuda {

template <bool kWide, Arithmetic kArithmetic>
struct GgmlKernels {
  // With 128 inputs in a tile, more rows would not fit: in shared memory for bf16, or in registers for int8.
  static constexpr int kTall = kWide ? kTallRows : 96;

  template <int kRows, GgmlFormat kOnly = GgmlFormat{}>
  static constexpr auto kLauncher = launch_single<GgmlStage<kWide, kArithmetic, kRows, kOnly>>;

  // With so few rows, decoding the weights is most of the work, so the commonest formats have kernels without branches.
  template <int kRows>
  static auto few_rows_launcher(const GgmlFormat& format) {
    if constexpr (kArithmetic == Arithmetic::kInt8) {
      return kLauncher<16>;
    } else if constexpr (kWide) {
      return format == kQ6K ? kLauncher<kRows, kQ6K> : kLauncher<kRows>;
    } else {
      return format == kQ4K     ? kLauncher<kRows, kQ4K>
             : format == kQ5K   ? kLauncher<kRows, kQ5K>
             : format == kIq4Xs ? kLauncher<kRows, kIq4Xs>
                                : kLauncher<kRows>;
    }
  }

  static auto launcher(const LinearArgs& args) {
    return args.rows <= 8               ? few_rows_launcher<8>(args.weights.format.ggml)
           : args.rows <= 16            ? few_rows_launcher<16>(args.weights.format.ggml)
           : args.rows <= 32            ? kLauncher<32>
           : args.rows <= kMaxShortRows ? kLauncher<kMaxShortRows>
                                        : kLauncher<kTall>;
  }

  static void launch(const LinearArgs& args, const Launch& where) {
    for_each_launch(args, kTall, kTall, [&](const LinearArgs& part) { launcher(part)(part, where); });
  }
};

template <bool kWide>
void launch_ggml(const LinearArgs& args, const Launch& where) {
  switch (args.arithmetic) {
    case Arithmetic::kBf16:
    case Arithmetic::kFp16:
      return GgmlKernels<kWide, Arithmetic::kBf16>::launch(args, where);
    case Arithmetic::kInt8:
      return GgmlKernels<kWide, Arithmetic::kInt8>::launch(args, where);
    case Arithmetic::kInt8PerToken:
      return launch_single<GgmlStage<kWide, Arithmetic::kInt8PerToken, kTallRows>>(args, where);
  }
}

}  // namespace ampflash::cuda
