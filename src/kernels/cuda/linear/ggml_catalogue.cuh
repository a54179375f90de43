// The GEMM kernels that are compiled for ggml's block types, and the choice among them.
//
// The generic kernels branch on the format at run time, and take up to a third longer. So the four commonest formats
// have kernels of their own. To keep the build short, even those formats use the generic kernels for 33 to
// kMaxShortRows rows. A format is "wide" if it has more than five bits.
#pragma once

#include "kernels/cuda/linear/catalogue.cuh"

namespace ampflash::cuda {

// The most rows that one thread block multiplies. A tile has 64 inputs if the format is `wide` (over five bits), and
// otherwise 128. With 128, more than 96 rows would not fit in shared memory (in bf16) or in registers (in int8).
constexpr int tallest_ggml_block(bool wide) { return wide ? kTallRows : 96; }

template <bool kWide, GgmlFormat kOnly, Arithmetic kArithmetic>
struct GgmlKernels {
  template <int kRows>
  static constexpr auto kLauncher = launch_single<GgmlStage<kWide, kArithmetic, kRows, kOnly>>;

  static auto launcher(int rows) {
    if constexpr (kOnly.bits == 0) {
      if (rows > 32 && rows <= kMaxShortRows) return kLauncher<kMaxShortRows>;
    } else if constexpr (kArithmetic == Arithmetic::kBf16) {
      if (rows <= 8) return kLauncher<8>;
      if (rows > 16 && rows <= 24) return kLauncher<24>;
    }
    return rows <= 16 ? kLauncher<16> : rows <= 32 ? kLauncher<32> : kLauncher<tallest_ggml_block(kWide)>;
  }
};

// Launches the kernel that is compiled for the format `kOnly`, or the generic kernel if `kOnly` is left at its default.
template <bool kWide, GgmlFormat kOnly = GgmlFormat{}>
void launch_ggml_kernel(const LinearArgs& args, const Launch& where) {
  switch (args.arithmetic) {
    case Arithmetic::kBf16:
    case Arithmetic::kFp16:
      return GgmlKernels<kWide, kOnly, Arithmetic::kBf16>::launcher(args.rows)(args, where);
    case Arithmetic::kInt8:
      return GgmlKernels<kWide, kOnly, Arithmetic::kInt8>::launcher(args.rows)(args, where);
    case Arithmetic::kInt8PerToken:
      return launch_single<GgmlStage<kWide, Arithmetic::kInt8PerToken, kTallRows, kOnly>>(args, where);
  }
}

extern template void launch_ggml_kernel<false, kQ4K>(const LinearArgs&, const Launch&);
extern template void launch_ggml_kernel<false, kQ5K>(const LinearArgs&, const Launch&);
extern template void launch_ggml_kernel<false, kIq4Xs>(const LinearArgs&, const Launch&);

template <bool kWide>
void launch_ggml(const LinearArgs& args, const Launch& where) {
  const GgmlFormat& format = args.weights.format.ggml;
  auto launch_own = launch_ggml_kernel<kWide>;
  if constexpr (kWide) {
    if (format == kQ6K) launch_own = launch_ggml_kernel<true, kQ6K>;
  } else {
    if (format == kQ4K) launch_own = launch_ggml_kernel<false, kQ4K>;
    if (format == kQ5K) launch_own = launch_ggml_kernel<false, kQ5K>;
    if (format == kIq4Xs) launch_own = launch_ggml_kernel<false, kIq4Xs>;
  }
  if (args.arithmetic == Arithmetic::kInt8PerToken) return launch_own(args, where);
  for_each_launch(args, tallest_ggml_block(kWide), tallest_ggml_block(kWide), [&](const LinearArgs& part) {
    (part.rows > 32 && part.rows <= kMaxShortRows ? launch_ggml_kernel<kWide> : launch_own)(part, where);
  });
}

}  // namespace ampflash::cuda
