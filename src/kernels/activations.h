#pragma once

#include <cmath>
#include <numbers>

#include "kernels/operations.h"

namespace ampflash {

// Whether a gated epilogue uses GELU rather than SiLU. The switch has no default, so that adding an Epilogue value is a
// compile error here and is not silently treated as SiLU.
constexpr bool is_gelu(Epilogue epilogue) {
  switch (epilogue) {
    case Epilogue::kGatedGelu:
      return true;
    case Epilogue::kGatedSilu:
    case Epilogue::kBf16:
    case Epilogue::kFloat:
      break;
  }
  return false;
}

// activation(gate) * up, for GeGLU and SwiGLU. Both activations have the form x * sigmoid(a): the tanh approximation of
// GELU has a = 2 sqrt(2 / pi) (x + 0.044715 x^3), and SiLU has a = x.
AMPFLASH_HOST_DEVICE inline float gated(Epilogue epilogue, float gate, float up) {
  const float linear = is_gelu(epilogue) ? 1.5957691216F : 1;
  const float cubic = is_gelu(epilogue) ? 0.0713548163F : 0;
#ifdef __CUDA_ARCH__
  // Raw PTX, because __expf and __fdividef handle subnormals, which doubles the instructions and is not needed here.
  constexpr float kToBase2 = -std::numbers::log2e_v<float>;
  float sigmoid = gate * fmaf(gate * (kToBase2 * cubic), gate, kToBase2 * linear);
  asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(sigmoid));
  return gate * sigmoid * up;
#else
  return gate / (1 + std::exp(-gate * (linear + cubic * gate * gate))) * up;
#endif
}

}  // namespace ampflash
