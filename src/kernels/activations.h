#pragma once

#include <cmath>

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
  const float argument = is_gelu(epilogue) ? gate * (1.5957691216F + 0.0713548163F * gate * gate) : gate;
#ifdef __CUDA_ARCH__
  return __fdividef(gate, 1 + __expf(-argument)) * up;
#else
  return gate / (1 + std::exp(-argument)) * up;
#endif
}

}  // namespace ampflash
